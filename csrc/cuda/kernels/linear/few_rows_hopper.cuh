// Linear for up to 64 rows on Hopper, at the speed at which the weights arrive. The weights are wgmma's A operand, and
// x is B. A cluster makes one tile of columns, and its blocks split the depth. Weights in 8 bits are widened in
// registers, and go to mma.sync.
//
// A block takes under half of an SM, so the next launch fits beside it. Where the weights are settled, that launch
// fills its stages with them while this one still runs, and memory stays busy from one kernel into the next.
#pragma once

#include "linear/row_epilogue.cuh"
#include "ptx/bytes.cuh"
#include "ptx/cluster.cuh"
#include "ptx/launch.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "tiles/fragment.cuh"
#include "tiles/pipeline.cuh"
#include "tiles/swizzled.cuh"

namespace fusedops {

using Params = HopperFewRowsParams;

constexpr int kConsumerWarps = kWarpgroupSize / kWarpSize, kConsumerBarrier = 1;
constexpr int kBoxes = Config::kTileN / kWgmmaRows, kBoxBytes = kWgmmaRows * kBoxRowBytes;
constexpr bool kWidens = is_byte(Config::kStored);
constexpr int kStepDepth = kBoxRowBytes / size_of(Config::kStored);
constexpr int kXBoxes = Config::kNormalises ? 0 : kStepDepth / kBoxColumns, kXBoxBytes = Config::kRows * kBoxRowBytes;

// A stage holds the boxes of weights, and then x's. A normalised x stays whole instead, after the stages.
constexpr int kStageBytes = kBoxes * kBoxBytes + kXBoxes * kXBoxBytes;
constexpr int kNormalisedBytes = Config::kNormalises ? Params::kNormalisedBytes : 0;

// Row r's epilogue is block r % splits's, whose `splits` rows of sums from r - r % splits on come one from each block.
// The padding keeps the rows of a quad's lanes in different banks.
using SharedSums = float[Config::kRows][Config::kTileN + 4];
static_assert(Config::kRows % Params::kMaxSplits == 0);

constexpr int kBarrierBytes = 512;
constexpr int kStages = (Params::kSharedBytes - sizeof(SharedSums) - kNormalisedBytes - kBarrierBytes) / kStageBytes;

struct Shared {
  unsigned char stages[kStages][kStageBytes];
  SharedSums sums;
  Run normalised[kNormalisedBytes / sizeof(Run) + 8];  // wgmma reads 8 runs from the start of each
  Pipeline<kStages> pipeline;
};
static_assert(sizeof(Shared) <= Params::kSharedBytes);

// A block's part of the problem.
struct Work {
  LinearGroup::Tile tile;
  int rank, first_depth, steps;

  FUSEDOPS_INLINE explicit Work(const Params& params)
      : tile(params.group.tile(blockIdx.x / params.splits, kOutputColumns)), rank(blockIdx.x % params.splits) {
    const int all = ceil_div(params.group.parts[0].depth, kStepDepth), share = ceil_div(all, params.splits);
    first_depth = rank * share * kStepDepth;
    steps = max(0, min(share, all - rank * share));
  }

  FUSEDOPS_INLINE int depth_of(int step) const { return first_depth + step * kStepDepth; }
};

class Producer {
 public:
  FUSEDOPS_INLINE Producer(const Params& params, Shared& shared, const Work& work)
      : params_(params), shared_(shared), work_(work) {}

  FUSEDOPS_INLINE void fill_stages_with_weights() {
    while (loaded_ < min(kStages, work_.steps)) load_next_weights();
  }

  FUSEDOPS_INLINE void run() {
    Cursor<kStages> at;
    for (int step = 0; step < work_.steps; ++step, at.advance()) {
      if (step == loaded_) load_next_weights();
#pragma unroll
      for (int box = 0; box < kXBoxes; ++box) {
        tma_load(shared_address(shared_.stages[at.stage()]) + kBoxes * kBoxBytes + box * kXBoxBytes, params_.x,
                 shared_.pipeline.full(at), work_.depth_of(step) + box * kBoxColumns, 0);
      }
    }
  }

 private:
  FUSEDOPS_INLINE void load_next_weights() {
    shared_.pipeline.wait_until_empty(at_);
    // The box of x has only the rows that exist. Nothing reads the sums of the others.
    const int x_rows = kXBoxes * params_.group.parts[0].epilogue.rows;
    Barrier& done = shared_.pipeline.expect(at_, kBoxes * kBoxBytes + x_rows * kBoxRowBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const TensorMap& map = params_.weights[Config::kGated ? box : work_.tile.part];
      const int column = work_.tile.column + box * kWgmmaRows % kOutputColumns;
      const int depth = work_.depth_of(loaded_) / (kStepDepth / kBoxColumns);  // a map counts in 16 bits
      tma_load_streaming(shared_address(shared_.stages[at_.stage()]) + box * kBoxBytes, map, done,
                         Config::kTransposed ? column : depth, Config::kTransposed ? depth : column);
    }
    at_.advance();
    ++loaded_;
  }

  const Params& params_;
  Shared& shared_;
  const Work& work_;
  Cursor<kStages> at_;
  int loaded_ = 0;  // steps
};

FUSEDOPS_INLINE void sync_consumers() { named_sync(kConsumerBarrier, kWarpgroupSize); }

// The rows' runs of one depth lie together. wgmma takes the runs after them for further rows, whose sums nothing reads.
FUSEDOPS_INLINE void normalise(const LinearGroup& group, Shared& shared, const Work& work) {
  const int rows = group.parts[0].epilogue.rows;
  normalise_rows<kConsumerWarps>(group, work.first_depth, work.depth_of(work.steps), sync_consumers,
                                 [&](int row, int depth, const Run& run) {
                                   shared.normalised[(depth - work.first_depth) / kRun * rows + row] = run;
                                 });
  fence_async_reads();
  sync_consumers();
}

using Sums = Fragment<Config::kRows>[kBoxes];

FUSEDOPS_INLINE u32 normalised_run(const Shared& shared, int step, int depth, int rows) {
  return shared_address(shared.normalised + (step * kStepDepth + depth) / kRun * rows);
}

// Starts one step's products, and returns once those of the step before have ended.
FUSEDOPS_INLINE void multiply_in_place(Sums& sums, const Shared& shared, Descriptor stage, int step, int rows) {
  wgmma_begin();
#pragma unroll
  for (int depth = 0; depth < kStepDepth; depth += kWgmmaDepth) {
    const u64 x = Config::kNormalises ? describe_runs(normalised_run(shared, step, depth, rows), rows * sizeof(Run))
                                      : stage.at(kBoxes * kBoxBytes + depth * sizeof(Scalar));
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int within = depth * (Config::kTransposed ? kBoxRowBytes : sizeof(Scalar));
      wgmma<Config::kType, false, Config::kTransposed>(sums[box], stage.at(box * kBoxBytes + within), x, true);
    }
  }
  wgmma_commit();
  wgmma_wait<1>();
}

// ldmatrix gives a lane four adjacent weights of each 16, and the lane reads the same four of x. That is not the
// instruction's order of the depth, which a sum does not mind, but it rules out wgmma.
FUSEDOPS_INLINE void widen_and_multiply(Sums& sums, const Shared& shared, u32 stage, int step, int rows) {
  constexpr int kRowGroups = Config::kRows / 8, kProducts = kStepDepth / kWgmmaDepth;
  const int run = lane_in_quad() / 2, half = lane_in_quad() % 2 * sizeof(uint2);
  const SwizzledTile<kWgmmaRows, kBoxRowBytes> weights = {stage}, x_boxes = {stage + kBoxes * kBoxBytes + half};
  const auto x_at = [&](int product, int group) {
    const int depth = product * kWgmmaDepth;
    if constexpr (Config::kNormalises)
      return normalised_run(shared, step, depth, rows) + u32((run * rows + lane_row()) * sizeof(Run)) + half;
    return x_boxes.address(lane_row(), run, depth / kBoxColumns * Config::kRows + 8 * group,
                           depth % kBoxColumns / kRun);
  };
  const int row = threadIdx.x / kWarpSize * kFragmentRows + lane_index() % kFragmentRows;
  u32 bytes[kBoxes][kProducts / 2][4];
#pragma unroll
  for (int i = 0; i < kBoxes * kProducts / 2; ++i) {
    const int box = i % kBoxes, two = i / kBoxes;
    load_matrices(bytes[box][two], weights.address(row, lane_index() / kFragmentRows, box * kWgmmaRows, 2 * two));
  }
  uint2 x[kProducts];
#pragma unroll
  for (int product = 0; kRowGroups == 1 && product < kProducts; ++product)
    x[product] = load_shared_pair(x_at(product, 0));
#pragma unroll
  for (int product = 0; product < kProducts; ++product) {
    u32 a[kBoxes][4];
#pragma unroll
    for (int i = 0; i < 4 * kBoxes; ++i) {
      const u32 word = bytes[i / 4][product / 2][product % 2 * 2 + i % 2];
      a[i / 4][i % 4] = widen_pair<Config::kType, Config::kStored>(word, i % 4 / 2 * 2);
    }
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      const uint2 b = kRowGroups == 1 ? x[product] : load_shared_pair(x_at(product, group));
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) mma<Config::kType>(sums[box] + 4 * group, a[box], b.x, b.y);
    }
  }
}

FUSEDOPS_INLINE void multiply(Sums& sums, Shared& shared, const Work& work, int rows) {
  Cursor<kStages> at, previous;
#pragma unroll
  for (auto& box : sums) pin(box);
  for (int step = 0; step < work.steps; ++step, previous = at, at.advance()) {
    shared.pipeline.wait_until_full(at);
    const u32 stage = shared_address(shared.stages[at.stage()]);
    if constexpr (kWidens) {
      widen_and_multiply(sums, shared, stage, step, rows);
      shared.pipeline.release_by_lane(at);
    } else {
      multiply_in_place(sums, shared, Descriptor(stage), step, rows);
      if (step > 0) shared.pipeline.release(previous);
    }
  }
  if constexpr (!kWidens) wgmma_wait<0>();
#pragma unroll
  for (auto& box : sums) pin(box);
}

FUSEDOPS_INLINE void send(const Sums& sums, Shared& shared, const Work& work, int rows, int splits) {
  const int column = threadIdx.x / kWarpSize * kFragmentRows + lane_row();
#pragma unroll
  for (int i = 0; i < Config::kRows / 2; ++i) {
    const int row = 2 * lane_in_quad() + column_of(i), owner = row & (splits - 1);
    if (row >= rows) continue;
    float* destination = shared.sums[row - owner + work.rank] + column + 8 * half_of(i);
    if (splits > 1) destination = in_block(destination, owner);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) destination[box * kWgmmaRows] = sums[box][i];
  }
}

// Adds up the blocks' sums of one row, in the order of their depths.
FUSEDOPS_INLINE void gather(float (&totals)[kLaneSums], const Shared& shared, int first, int splits) {
  fill(totals, 0.f);
#pragma unroll 1
  for (int rank = 0; rank < splits; ++rank) {
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) totals[i] += shared.sums[first + rank][i * kWarpSize + lane_index()];
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, kWidens&& Config::kRows > 16 ? 2 : 3)
    fusedops_linear_few_rows_hopper(const __grid_constant__ Params params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const LinearGroup& group = params.group;
  const Work work(params);
  const int warp = uniform(threadIdx.x / kWarpSize), rows = group.parts[0].epilogue.rows;
  const auto produces = [&] { return warp == kConsumerWarps && elect_one(); };

  Producer producer(params, shared, work);
  if (produces()) {
    shared.pipeline.init(kWidens ? kWarpgroupSize : kConsumerWarps);
    fence_barrier_init();
    if constexpr (!Config::kNormalises) prefetch_map(params.x);
    if (group.has_settled_weights) producer.fill_stages_with_weights();
  }
  if constexpr (Config::kNormalises) {
    constexpr int kLine = 128 / sizeof(Scalar);
    for (int depth = threadIdx.x * kLine; depth < group.parts[0].depth; depth += Config::kThreads * kLine)
      prefetch_to_l2(row_of(group.gain, 0) + depth);
  }
  if (threadIdx.x < Config::kTileN) {
    prefetch_terms(group, work.tile.part + threadIdx.x / kOutputColumns,
                   work.tile.column + threadIdx.x % kOutputColumns);
  }
  __syncthreads();
  if (params.splits > 1) announce_start();
  if (group.has_settled_weights) let_next_kernel_start();
  if (params.splits > 1) wait_for_cluster_to_start();
  wait_for_previous_kernel();

  // The rows' epilogues are dealt to the warps of all the cluster's blocks.
  const int first_row = warp * params.splits + work.rank, row_step = Config::kThreads / kWarpSize * params.splits;
  RowEpilogue next;
  if (produces()) producer.run();
  __syncwarp();
  next.load(group, work.tile, first_row);
  if (warp < kConsumerWarps) {
    Sums sums = {};
    if constexpr (Config::kNormalises) normalise(group, shared, work);
    multiply(sums, shared, work, rows);
    send(sums, shared, work, rows, params.splits);
  }
  params.splits > 1 ? cluster_sync() : __syncthreads();

  for (int row = first_row; row < rows; row += row_step) {
    const RowEpilogue epilogue = next;
    next.load(group, work.tile, row + row_step);
    float totals[kLaneSums];
    gather(totals, shared, row - work.rank, params.splits);
    epilogue.finish(group, work.tile, row, totals);
  }
}

}  // namespace fusedops
