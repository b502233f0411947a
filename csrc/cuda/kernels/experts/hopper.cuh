// The grouped products on Hopper, as a persistent kernel with a producer warpgroup and two consumer warpgroups.
//
// TMA cannot gather, so the producer's threads copy the pairs' rows into its swizzled boxes, and only weights come by
// TMA. The consumers share each tile, or in ping-pong take whole tiles in turn, as in linear/hopper.cuh.
#pragma once

#include "experts/scatter.cuh"
#include "ptx/launch.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "tiles/pipeline.cuh"

namespace fusedops {

constexpr int kConsumers = 2, kWarpgroupWarps = kWarpgroupSize / kWarpSize;
constexpr int kSharers = Config::kPingPong ? 1 : kConsumers, kRowBlocks = Config::kTileM / kSharers / kWgmmaRows;
constexpr int kTileDepth = kBoxColumns, kBoxBytes = kBoxColumns * kBoxRowBytes;
constexpr int kLeftBoxes = Config::kTileM / kBoxColumns, kRightBoxes = Config::kTileN / kBoxColumns;

struct Stage {
  unsigned char left[kLeftBoxes * kBoxBytes], right[kRightBoxes * kBoxBytes];
};

using Patches = unsigned char[kConsumers * kWarpgroupWarps][Scatter::Patch::kBytes];
constexpr int kBarrierBytes = 1024, kStages = (kHopperSharedBytes - sizeof(Patches) - kBarrierBytes) / sizeof(Stage);

struct Shared {
  Stage stages[kStages];
  Patches patches;
  Pipeline<kStages> pipeline;
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

// Calls visit(work) for each tile that falls to this block.
template <class Visit>
FUSEDOPS_INLINE void each_tile(const GroupedParams& params, Visit visit) {
  Group group = Work::group_of(params, blockIdx.x);
  for (u32 index = blockIdx.x; uniform(group.expert) >= 0; index += gridDim.x) {
    const Work work(
        params, {uniform(group.expert), uniform(group.first), uniform(group.pairs), uniform(group.first_tile)}, index);
    group = Work::group_of(params, index + gridDim.x);
    visit(work);
  }
}

// Each thread copies the same 16 bytes of every kRowsAtOnce-th row of a box.
class Producer {
 public:
  FUSEDOPS_INLINE Producer(const HopperGroupedParams& params, Shared& shared)
      : params_(params.common), problem_(params.common.problem), weights_(params.weights), shared_(shared) {}

  FUSEDOPS_INLINE void run() {
    each_tile(params_, [this](const Work& work) {
      if constexpr (Config::kGradient) {
        feed_gradient(work);
      } else {
        feed_product(work);
      }
    });
    wait_for_own_copies<0>();
  }

 private:
  static constexpr int kRowChunks = kBoxRowBytes / kChunkBytes, kRowsAtOnce = kWarpgroupSize / kRowChunks;
  static constexpr int kRun = kChunkBytes / sizeof(Scalar);

  FUSEDOPS_INLINE static int own_row(int i) { return threadIdx.x / kRowChunks + i * kRowsAtOnce; }
  FUSEDOPS_INLINE static int own_column() { return threadIdx.x % kRowChunks * kRun; }

  FUSEDOPS_INLINE static u32 own_place(const void* box, int i) {
    const SwizzledTile<kBoxColumns, kBoxRowBytes> tile = {shared_address(box)};
    return tile.address(own_row(0), threadIdx.x % kRowChunks, i * kRowsAtOnce, 0);
  }

  // With a stride that fits 32 bits, this is one instruction.
  FUSEDOPS_INLINE static const Scalar* source(const PairRows& operand, int row, int column) {
    const char* start = static_cast<const char*>(operand.rows.data) + column * sizeof(Scalar);
    return reinterpret_cast<const Scalar*>(start + u64(u32(row)) * u32(operand.rows.stride * sizeof(Scalar)));
  }

  // A row past the tile's last is not copied. It holds whatever was there, and its result is not stored.
  FUSEDOPS_INLINE void feed_product(const Work& work) {
    int rows[Config::kTileM / kRowsAtOnce];
    list_rows(rows, problem_.left, work, 0);
    for (int depth = 0; depth < problem_.left.width; depth += kTileDepth) {
      shared_.pipeline.wait_until_empty(at_);
      Stage& stage = shared_.stages[at_.stage()];
      if (uniform(threadIdx.x / kWarpSize) == 0 && elect_one()) load_weights(stage, work, depth);
      const int column = depth + own_column();
#pragma unroll
      for (int i = 0; i < Config::kTileM / kRowsAtOnce; ++i) {
        if (rows[i] >= 0)
          copy_or_zero(own_place(stage.left, i), source(problem_.left, rows[i], column), column < problem_.left.width);
      }
      publish();
    }
  }

  FUSEDOPS_INLINE void load_weights(Stage& stage, const Work& work, int depth) {
    int bytes = 0;
#pragma unroll
    for (int box = 0; box < kRightBoxes; ++box)
      bytes += work.column(problem_, box * kBoxColumns).available > 0 ? kBoxBytes : 0;
    Barrier& done = shared_.pipeline.expect(at_, bytes);
#pragma unroll
    for (int box = 0; box < kRightBoxes; ++box) {
      const auto [column, available] = work.column(problem_, box * kBoxColumns);
      if (available <= 0) continue;
      tma_load(shared_address(stage.right) + box * kBoxBytes, weights_, done, Config::kTransposed ? column : depth,
               Config::kTransposed ? depth : column, work.expert, 0);
    }
  }

  // Here the pairs are the depth, so past the last they are zeros.
  FUSEDOPS_INLINE void feed_gradient(const Work& work) {
    int left[kTileDepth / kRowsAtOnce], right[kTileDepth / kRowsAtOnce];
    for (int depth = 0; depth < work.pairs; depth += kTileDepth) {
      list_rows(left, problem_.left, work, depth);
      list_rows(right, problem_.right, work, depth);
      shared_.pipeline.wait_until_empty(at_);
      Stage& stage = shared_.stages[at_.stage()];
      copy_boxes<kLeftBoxes>(stage.left, problem_.left, left, work.row);
      copy_boxes<kRightBoxes>(stage.right, problem_.right, right, work.tile * Config::kTileN);
      publish();
    }
  }

  template <int kBoxes, int kCount>
  FUSEDOPS_INLINE static void copy_boxes(unsigned char* boxes, const PairRows& operand, const int (&rows)[kCount],
                                         int first) {
    first += own_column();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Scalar* row = source(operand, max(rows[i], 0), first);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        copy_or_zero(own_place(boxes, i) + box * kBoxBytes, row + box * kBoxColumns,
                     rows[i] >= 0 && first + box * kBoxColumns < operand.width);
      }
    }
  }

  template <int kCount>
  FUSEDOPS_INLINE void list_rows(int (&rows)[kCount], const PairRows& operand, const Work& work, int skipped) const {
    const int* list = row_list(params_, operand) + work.first + skipped;
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = skipped + own_row(i) < work.pairs ? list[own_row(i)] : -1;
  }

  FUSEDOPS_INLINE void publish() {
    shared_.pipeline.full(at_).arrive_after_copies();
    at_.advance();
  }

  const GroupedParams& params_;
  const GroupedProduct& problem_;
  const TensorMap& weights_;
  Shared& shared_;
  Cursor<kStages> at_;
};

class Consumer {
 public:
  FUSEDOPS_INLINE Consumer(const GroupedParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), turns_(Config::kPingPong ? index() : 0) {}

  // A tile that is at most half full costs half the products.
  FUSEDOPS_INLINE void run() {
    bool is_own = !Config::kPingPong || index() == 0;
    each_tile(params_, [&](const Work& work) {
      const int steps = ceil_div(work.depth(params_.problem), kTileDepth);
      const int rows = work.rows(params_.problem) - first_block() * kWgmmaRows;
      if (!is_own) {
        at_.skip(steps);
      } else if (rows > (kRowBlocks - 1) * kWgmmaRows) {
        make<kRowBlocks>(work, steps);
      } else if constexpr (kRowBlocks > 1) {
        make<1>(work, steps);
      } else {
        stand_by(steps);
      }
      if constexpr (Config::kPingPong) is_own = !is_own;
    });
  }

 private:
  FUSEDOPS_INLINE int index() const { return warp_ / kWarpgroupWarps; }
  FUSEDOPS_INLINE int first_block() const { return Config::kPingPong ? 0 : index() * kRowBlocks; }

  template <int kBlocks>
  FUSEDOPS_INLINE void make(const Work& work, int steps) {
    const auto scatter = [&](int block) {
      const int first_row = (first_block() + block) * kWgmmaRows + warp_ % kWarpgroupWarps * kFragmentRows;
      return Scatter(params_, work, first_row, {shared_address(shared_.patches[warp_])});
    };
    Sums sums[kBlocks];
    const Scatter first = scatter(0);  // its rows are looked up under the products
#pragma unroll
    for (Sums& block : sums) {
      start_from_bias(block, params_.problem, work);
      pin(block);
    }
    if constexpr (Config::kPingPong) turns_.take();
    const Cursor<kStages> last = multiply(sums, steps);
    if constexpr (Config::kPingPong) turns_.pass();
    wgmma_wait<0>();
    if (steps > 0) shared_.pipeline.release(last);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      pin(sums[block]);
      (block == 0 ? first : scatter(block)).finish(sums[block]);
    }
  }

  // Leaves the last step's products in flight, and returns the stage that they read.
  template <int kBlocks>
  FUSEDOPS_INLINE Cursor<kStages> multiply(Sums (&sums)[kBlocks], int steps) {
    constexpr bool kRightByDepth = Config::kGradient || Config::kTransposed;
    Cursor<kStages> previous;
    for (int step = 0; step < steps; ++step) {
      shared_.pipeline.wait_until_full(at_);
      if constexpr (Config::kFence) fence_async_reads();
      const Stage& stage = shared_.stages[at_.stage()];
      const Descriptor left(shared_address(stage.left) + first_block() * kBoxBytes),
          right(shared_address(stage.right), kBoxBytes);
      wgmma_begin();
#pragma unroll
      for (int depth = 0; depth < kTileDepth; depth += kWgmmaDepth) {
        const int along_row = depth * sizeof(Scalar), down = depth * kBoxRowBytes;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          wgmma<Config::kType, kRightByDepth, Config::kGradient>(
              sums[block], left.at(block * kBoxBytes + (Config::kGradient ? down : along_row)),
              right.at(kRightByDepth ? down : along_row), true);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) shared_.pipeline.release(previous);
      previous = at_;
      at_.advance();
    }
    return previous;
  }

  FUSEDOPS_INLINE void stand_by(int steps) {
    for (int step = 0; step < steps; ++step, at_.advance()) {
      shared_.pipeline.wait_until_full(at_);
      shared_.pipeline.release(at_);
    }
  }

  const GroupedParams& params_;
  Shared& shared_;
  const int warp_;
  Turns<kConsumers> turns_;
  Cursor<kStages> at_;
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    fusedops_experts_hopper(const __grid_constant__ HopperGroupedParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) {
    shared.pipeline.init(kSharers * kWarpgroupWarps, kWarpgroupSize + !Config::kGradient);
    fence_barrier_init();
    if constexpr (!Config::kGradient) prefetch_map(params.weights);
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupWarps) {
    shrink_registers<Config::kPingPong ? 40 : 56>();
    Producer(params, shared).run();
  } else {
    grow_registers<Config::kPingPong ? 232 : 224>();
    Consumer(params.common, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace fusedops
