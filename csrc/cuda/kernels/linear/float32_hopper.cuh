// The product and its epilogue in fp32, on Hopper's tensor cores. Each operand is a high and a low TF32 part:
//
//   x W = x_high W_high + (x_low W_high + x_high W_low)
//
// Tensor cores truncate as they accumulate. So the first term leaves them after each step and is added with rounding,
// while the others, which are 2^11 times smaller, can stay.
//
// One warp loads x by TMA, and the consumers split it in registers. The producer's other warps copy the weights, and
// split them in shared memory. They also transpose those that need it, which wgmma does only for 16 bits.
#pragma once

#include "linear/activation.cuh"
#include "linear/tile_order.cuh"
#include "ptx/launch.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "tiles/fragment.cuh"
#include "tiles/pipeline.cuh"
#include "tiles/swizzled.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Params = Float32LinearParams;

constexpr int kConsumers = 2, kWarpgroupWarps = kWarpgroupSize / kWarpSize, kSplitterWarps = Config::kTileN / kWarpSize;
static_assert(Config::kTileM == kConsumers * kWgmmaRows && kSplitterWarps < kWarpgroupWarps);
constexpr int kTileDepth = kBoxRowBytes / sizeof(float), kRun = kChunkBytes / sizeof(float);
constexpr int kProducts = kBoxRowBytes / kWgmmaDepthBytes;  // in a step, for each term

// A gated tile holds the gate's columns and then the same columns of `up`.
constexpr int kOutputColumns = Config::kGated ? Config::kTileN / 2 : Config::kTileN;
using TileOrder = BandOrder<kOutputColumns>;

using RowTile = SwizzledTile<Config::kTileM, kBoxRowBytes>;
using WeightTile = SwizzledTile<Config::kTileN, kBoxRowBytes>;

struct Stage {
  unsigned char x[RowTile::kBytes], high[WeightTile::kBytes], low[WeightTile::kBytes];
};

constexpr int kBarrierBytes = 1024, kStages = (kHopperSharedBytes - kBarrierBytes) / sizeof(Stage);

struct Shared {
  Stage stages[kStages];
  Pipeline<kStages> pipeline;
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

// The low part is scaled up, or that of a tiny value would fall below TF32's range.
constexpr float kLowScale = 0x1p11f;

FUSEDOPS_INLINE void split(u32 bits, u32& high, u32& low) {
  constexpr u32 kTf32Bits = 0xffffe000u, kHalfStep = 0x1000;
  const float value = __uint_as_float(bits);
  // The largest values would round to infinity. The sum gives a NaN a payload that survives the cut.
  high = (fabsf(value) < 0x1.ffep127f ? bits + kHalfStep : __float_as_uint(value + 0.f)) & kTf32Bits;
  low = __float_as_uint((value - __uint_as_float(high)) * kLowScale);
}

FUSEDOPS_INLINE int steps_of(const LinearGroup& group) { return ceil_div(group.parts[0].depth, kTileDepth); }

FUSEDOPS_INLINE void load_rows(const Params& params, Shared& shared) {
  const TileOrder order(params.group);
  Cursor<kStages> at;
  for (u32 index = order.first(); index < order.count(); index += order.step()) {
    const int row = order.origin(index).row;
    for (int step = 0; step < steps_of(params.group); ++step, at.advance()) {
      shared.pipeline.wait_until_empty(at);
      if (!elect_one()) continue;
      tma_load(shared_address(shared.stages[at.stage()].x), params.x, shared.pipeline.expect(at, RowTile::kBytes),
               step * kBoxColumns, row);
    }
  }
}

// A thread owns two squares of four columns by four inputs. It copies each into the runs where it will end up, so it
// waits only for its own copies.
class Splitter {
 public:
  FUSEDOPS_INLINE Splitter(const LinearGroup& group, Shared& shared, int thread)
      : group_(group),
        shared_(shared),
        chunk_(thread % WeightTile::kChunks),
        row_(thread / WeightTile::kChunks * kRun) {}

  FUSEDOPS_INLINE void run() {
    const TileOrder order(group_);
    int pending = 0;
    for (u32 index = order.first(); index < order.count(); index += order.step()) {
      const TileOrder::Origin origin = order.origin(index);
      for (int step = 0; step < steps_of(group_); ++step) {
        copy(group_.parts[origin.part], origin.column, step * kTileDepth + chunk_ * kRun);
        wait_for_own_copies<kStepsAhead>();
        if (pending == kStepsAhead) {
          finish();
        } else {
          ++pending;
        }
      }
    }
    wait_for_own_copies<0>();
    for (; pending > 0; --pending) finish();
  }

 private:
  static constexpr int kStepsAhead = 2, kSquares = 2, kSquaresApart = Config::kTileN / kSquares;

  FUSEDOPS_INLINE u32 place(const void* tile, int square, int i) const {
    return WeightTile{shared_address(tile)}.address(row_ + i, chunk_, square * kSquaresApart, 0);
  }

  FUSEDOPS_INLINE void copy(const LinearProblem& part, int first_column, int depth) {
    shared_.pipeline.wait_until_empty(copied_);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      const Rows& weight = Config::kGated && square == 1 ? part.up_weight : part.weight;
      const int column = first_column + row_ + (Config::kGated ? 0 : square * kSquaresApart);
      const int slow = Config::kTransposed ? depth : column, fast = Config::kTransposed ? column : depth;
      const float* source = static_cast<const float*>(weight.data) + slow * weight.stride + fast;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const bool exists = column + (Config::kTransposed ? 0 : i) < part.epilogue.columns &&
                            depth + (Config::kTransposed ? i : 0) < part.depth;
        copy_or_zero(place(shared_.stages[copied_.stage()].high, square, i), source + i * weight.stride, exists);
      }
    }
    commit_copies();
    copied_.advance();
  }

  FUSEDOPS_INLINE void finish() {
    const Stage& stage = shared_.stages[finished_.stage()];
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      u32 values[kRun][kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint4 run = load_shared_run(place(stage.high, square, i));
        values[i][0] = run.x, values[i][1] = run.y, values[i][2] = run.z, values[i][3] = run.w;
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        u32 high[kRun], low[kRun];
#pragma unroll
        for (int j = 0; j < kRun; ++j) split(Config::kTransposed ? values[j][i] : values[i][j], high[j], low[j]);
        store_shared(place(stage.high, square, i), {high[0], high[1], high[2], high[3]});
        store_shared(place(stage.low, square, i), {low[0], low[1], low[2], low[3]});
      }
    }
    shared_.pipeline.publish(finished_);
    finished_.advance();
  }

  const LinearGroup& group_;
  Shared& shared_;
  const int chunk_, row_;
  Cursor<kStages> copied_, finished_;
};

class Consumer {
 public:
  FUSEDOPS_INLINE Consumer(const LinearGroup& group, Shared& shared, int warp)
      : group_(group), shared_(shared), warp_(warp), turns_(warp / kWarpgroupWarps) {}

  FUSEDOPS_INLINE void run() {
    const TileOrder order(group_);
    for (u32 index = order.first(); index < order.count(); index += order.step()) {
      Sums sums = {}, small = {};
      for (int step = 0; step < steps_of(group_); ++step, at_.advance()) multiply(sums, small);
      // An infinite operand makes the small terms NaN, while the large one alone is right.
#pragma unroll
      for (int i = 0; i < kValues; ++i) sums[i] = isfinite(small[i]) ? fmaf(small[i], 1 / kLowScale, sums[i]) : sums[i];
      const auto [row, part, column] = order.origin(index);
      finish(sums, group_.parts[part].epilogue, row + warp_ * kFragmentRows + lane_row(), column + 2 * lane_in_quad());
    }
  }

 private:
  using Sums = Fragment<Config::kTileN>;
  using Values = Vector<Dtype::kFloat32, Config::kVector>;
  static constexpr int kValues = Config::kTileN / 2;

  FUSEDOPS_INLINE void multiply(Sums& sums, Sums& small) {
    shared_.pipeline.wait_until_full(at_);
    const Stage& stage = shared_.stages[at_.stage()];
    const RowTile x = {shared_address(stage.x)};
    u32 high[kProducts][4], low[kProducts][4];
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      load_matrices(high[i], x.address(warp_ * kFragmentRows + lane_index() % 16, lane_index() / 16, 0, 2 * i));
    }
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) split(high[i][j], high[i][j], low[i][j]);
      pin(high[i]);
      pin(low[i]);
    }

    const Descriptor weights_high(shared_address(stage.high)), weights_low(shared_address(stage.low));
    Sums large;
    pin(small);
    turns_.take();
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) wgmma_tf32(large, high[i], weights_high.at(i * kWgmmaDepthBytes), i > 0);
    wgmma_commit();
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      wgmma_tf32(small, low[i], weights_high.at(i * kWgmmaDepthBytes), true);
      wgmma_tf32(small, high[i], weights_low.at(i * kWgmmaDepthBytes), true);
    }
    wgmma_commit();
    turns_.pass();
    wgmma_wait<1>();
    pin(large);
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] += large[i];
    wgmma_wait<0>();
    pin(small);
    shared_.pipeline.release(at_);
  }

  // Calls visit(i, row, column) for each vector of the lane's results that exists.
  template <class Visit>
  FUSEDOPS_INLINE static void each_vector(const EpilogueProblem& after, int row, int column, Visit visit) {
#pragma unroll
    for (int i = 0; i < kOutputColumns / 2; i += Config::kVector) {
      if (row + 8 * half_of(i) < after.rows && column + column_of(i) < after.columns)
        visit(i, row + 8 * half_of(i), column + column_of(i));
    }
  }

  // Each pass's loads are all on their way before any store, which might write what they read.
  FUSEDOPS_INLINE static void finish(Sums& sums, const EpilogueProblem& after, int first_row, int first_column) {
    const auto add = [&](const Rows& term, Index stride) {
      each_vector(after, first_row, first_column, [&](int i, int row, int column) {
        const Values values = Values::load(term.data, row * stride + column);
#pragma unroll
        for (int j = 0; j < Config::kVector; ++j) sums[i + j] += values[j];
      });
    };
    const auto store = [&](const Rows& result, int first) {
      each_vector(after, first_row, first_column, [&](int i, int row, int column) {
        Values::round(sums + first + i).store(result.data, row * result.stride + column);
      });
    };
    if (after.bias.data != nullptr) add(after.bias, 0);
    if (after.keeps()) store(after.before, 0);
    if (Config::kGated && after.keeps()) store(after.up, kValues / 2);
#pragma unroll
    for (int i = 0; i < kOutputColumns / 2; ++i) {
      sums[i] = activate<Config::kActivation, Dtype::kFloat32>(sums[i]);
      if constexpr (Config::kGated) sums[i] *= sums[i + kValues / 2];
    }
    if (after.residual.data != nullptr) add(after.residual, after.residual.stride);
    store(after.y, 0);
  }

  const LinearGroup& group_;
  Shared& shared_;
  const int warp_;
  Turns<kConsumers> turns_;
  Cursor<kStages> at_;
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    fusedops_linear_float32_hopper(const __grid_constant__ Params params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) {
    shared.pipeline.init(kConsumers * kWarpgroupWarps, 1 + kSplitterWarps);
    fence_barrier_init();
    prefetch_map(params.x);
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupWarps) {
    shrink_registers<72>();
    if (warp == 0) {
      load_rows(params, shared);
    } else if (warp <= kSplitterWarps) {
      Splitter(params.group, shared, threadIdx.x - kWarpSize).run();
    }
  } else {
    grow_registers<216>();
    Consumer(params.group, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace fusedops
