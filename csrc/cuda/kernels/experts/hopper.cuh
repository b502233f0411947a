// The grouped products on Hopper, as a persistent kernel with a producer warpgroup and two consumer warpgroups.
//
// TMA cannot gather, so the producer's threads copy the pairs' rows into its swizzled boxes, and only weights come by
// TMA. Each consumer takes 64 of a tile's rows. Smaller tiles in ping-pong hide the epilogue, but move too many bytes.
//
// Even these tiles wait for L2. So two blocks take adjacent tiles in step, and where those lie one above the other each
// loads half of the weights for both.
#pragma once

#include "experts/scatter.cuh"
#include "ptx/cluster.cuh"
#include "ptx/launch.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "tiles/pipeline.cuh"

namespace fusedops {

constexpr int kConsumers = 2, kWarpgroupWarps = kWarpgroupSize / kWarpSize;
static_assert(Config::kTileM == kConsumers * kWgmmaRows);
constexpr int kCluster = Config::kCluster;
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

FUSEDOPS_INLINE int rank() { return blockIdx.x % kCluster; }

// Calls visit(work) for each tile that falls to this block. Past the last tile it keeps in step with its neighbour, on
// that one's tile with no rows.
template <class Visit>
FUSEDOPS_INLINE void each_tile(const GroupedParams& params, Visit visit) {
  Group group = Work::group_of(params, blockIdx.x);
  for (u32 index = blockIdx.x;; index += gridDim.x) {
    const bool is_spare = uniform(group.expert) < 0;
    if (is_spare && rank() > 0) group = Work::group_of(params, index - 1);
    if (uniform(group.expert) < 0) return;
    Work work(params, {uniform(group.expert), uniform(group.first), uniform(group.pairs), uniform(group.first_tile)},
              index - is_spare);
    if (is_spare) work.pairs = work.row = 0;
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

  // A row past the tile's last is cleared once in each stage. Its result is not stored, but zeros cost the least power.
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
        if (rows[i] < 0 && depth >= kStages * kTileDepth) continue;
        copy_or_zero(own_place(stage.left, i), source(problem_.left, max(rows[i], 0), column),
                     rows[i] >= 0 && column < problem_.left.width);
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
    const bool shares = kCluster > 1 && (rank() == 0 ? work.has_tile_below : work.row > 0);
#pragma unroll
    for (int box = 0; box < kRightBoxes; ++box) {
      const auto [column, available] = work.column(problem_, box * kBoxColumns);
      if (available <= 0) continue;
      const u32 destination = shared_address(stage.right) + box * kBoxBytes;
      const int fast = Config::kTransposed ? column : depth, slow = Config::kTransposed ? depth : column;
      if (!shares) {
        tma_load(destination, weights_, done, fast, slow, work.expert, 0);
      } else if (box % kCluster == rank()) {
        tma_multicast<kCluster>(destination, weights_, done, fast, slow, work.expert, 0);
      }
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
      : params_(params), shared_(shared), warp_(warp) {}

  // A tile that is at most half full, either way, costs half the products.
  FUSEDOPS_INLINE void run() {
    each_tile(params_, [&](const Work& work) {
      const int steps = ceil_div(work.depth(params_.problem), kTileDepth);
      if (work.rows(params_.problem) <= index() * kWgmmaRows) return stand_by(steps);
      const Scatter scatter(params_, work, warp_ * kFragmentRows, {shared_address(shared_.patches[warp_])});
      Sums sums;
      start_from_bias(sums, params_.problem, work);
      pin(sums);
      if (!kInHalves && work.column(params_.problem, Config::kTileN / 2).available <= 0) {
        multiply(reinterpret_cast<Fragment<Config::kTileN / 2>&>(sums), steps);
      } else {
        multiply(sums, steps);
      }
      pin(sums);
      scatter.finish(sums);
    });
  }

 private:
  FUSEDOPS_INLINE int index() const { return warp_ / kWarpgroupWarps; }

  template <int kCount>
  FUSEDOPS_INLINE void multiply(float (&sums)[kCount], int steps) {
    constexpr bool kRightByDepth = Config::kGradient || Config::kTransposed;
    Cursor<kStages> previous;
    for (int step = 0; step < steps; ++step) {
      shared_.pipeline.wait_until_full(at_);
      fence_async_reads();  // the rows came by ordinary copies
      const Stage& stage = shared_.stages[at_.stage()];
      const Descriptor left(shared_address(stage.left) + index() * kBoxBytes),
          right(shared_address(stage.right), kBoxBytes);
      wgmma_begin();
#pragma unroll
      for (int depth = 0; depth < kTileDepth; depth += kWgmmaDepth) {
        const int along_row = depth * sizeof(Scalar), down = depth * kBoxRowBytes;
        wgmma<Config::kType, kRightByDepth, Config::kGradient>(sums, left.at(Config::kGradient ? down : along_row),
                                                               right.at(kRightByDepth ? down : along_row), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) shared_.pipeline.release<kCluster>(previous);
      previous = at_;
      at_.advance();
    }
    wgmma_wait<0>();
    if (steps > 0) shared_.pipeline.release<kCluster>(previous);
  }

  FUSEDOPS_INLINE void stand_by(int steps) {
    for (int step = 0; step < steps; ++step, at_.advance()) {
      shared_.pipeline.wait_until_full(at_);
      shared_.pipeline.release<kCluster>(at_);
    }
  }

  const GroupedParams& params_;
  Shared& shared_;
  const int warp_;
  Cursor<kStages> at_;
};

extern "C" __global__ void __cluster_dims__(kCluster, 1, 1) __launch_bounds__(Config::kThreads, 1)
    fusedops_experts_hopper(const __grid_constant__ HopperGroupedParams params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) {
    shared.pipeline.init(kCluster * kConsumers * kWarpgroupWarps, kWarpgroupSize + !Config::kGradient);
    fence_barrier_init();
    if constexpr (!Config::kGradient) prefetch_map(params.weights);
  }
  if constexpr (kCluster > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < kWarpgroupWarps) {
    shrink_registers<56>();
    Producer(params, shared).run();
  } else {
    grow_registers<224>();
    Consumer(params.common, shared, warp - kWarpgroupWarps).run();
  }

  // A block must outlive its neighbour's last arrivals on its barriers.
  if constexpr (kCluster > 1) cluster_sync();
}

}  // namespace fusedops
