// y = activation(x W + bias) * (x U) + residual for Hopper, as a persistent kernel with one producer thread and two
// consumer warpgroups.
//
// In ping-pong each consumer takes whole tiles in turn, which hides one's epilogue under the other's products.
// Otherwise both share a larger tile, which moves fewer bytes a product. The blocks of a cluster work on adjacent rows
// and each loads its share of the weights for all. Sibling products lie side by side, as one wide matrix.
//
// Where there are too few tiles to fill the card, the blocks of a cluster split one tile's depth instead.
//
// Terms, such as an adapter's second product, are further steps of a tile, which only the producer can tell apart.
//
// With FP8 operands a step covers as many bytes, so depths here count in 16 bits either way.
#pragma once

#include "linear/activation.cuh"
#include "linear/box_backward.cuh"
#include "linear/fragment_scales.cuh"
#include "linear/hopper_producer.cuh"
#include "linear/rotation.cuh"
#include "ptx/cluster.cuh"
#include "ptx/launch.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "tiles/box.cuh"

namespace fusedops {

class Consumer {
 public:
  FUSEDOPS_INLINE Consumer(const Params& params, Shared& shared, int index)
      : params_(params), shared_(shared), index_(index), warp_(uniform(threadIdx.x % kWarpgroupSize / kWarpSize)) {}

  FUSEDOPS_INLINE void run() {
    const TileOrder order(params_.group);
    const int steps = steps_of(params_).count + term_steps(params_);
    const int lead = Config::kPingPong ? index_ : 0, tiles_a_round = kConsumers / kSharers;
    Turns<kConsumers> turns(Config::kPingPong ? index_ : 0);
    at_.skip(lead * steps);

    for (u32 index = order.first() + lead * order.step(); index < order.count();
         index += tiles_a_round * order.step()) {
      const auto [row, part, column] = order.origin(index);
      part_ = part;
      const int first_row = row + tile_row(0) + warp_ * kFragmentRows;
      Sums sums[kRowBlocks];
      start_from_bias(sums, column);
      Residual residuals[kRowBlocks];
      ArrivingTables tables;
#pragma unroll
      for (int block = 0; Config::kResidual && block < kRowBlocks; ++block) {
        load_residual(residuals[block], first_row + block * kWgmmaRows, column);
      }
      load_tables(tables, first_row);
      FragmentScales<kRowBlocks, kWgmmaRows> scales;
      if constexpr (Config::kFloat8) scales.load(params_.group.parts[this->part()], first_row, column);

      if constexpr (Config::kPingPong) turns.take();
      const Cursor<kStages> last = multiply(sums, steps);
      if constexpr (Config::kPingPong) {
        turns.pass();
        at_.skip(steps);
      }
#pragma unroll
      for (int block = 0; Config::kBackward && block < kRowBlocks; ++block)
        BoxBackward::prefetch<kOutputColumns>(params_.group, first_row + block * kWgmmaRows, column);
      wgmma_wait<0>();
      shared_.pipeline.release<kCluster>(last);
      if constexpr (kSplits > 1) {
        shared_.split.add_up(sums, warp_in_block());
        if (!Split::finishes(warp_in_block())) break;
      }
      if constexpr (Config::kFloat8) {
#pragma unroll
        for (Sums& block : sums) pin(block);
        scales.apply(sums, params_.group.parts[this->part()], column);
      }

#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        pin(sums[block]);
        const FragmentRotation rotation(tables);
        if (block + 1 < kRowBlocks) load_tables(tables, first_row + (block + 1) * kWgmmaRows);
        finish(sums[block], residuals[block], rotation, first_row + block * kWgmmaRows, column);
      }
    }
    if constexpr (kHoldsBack) send_held(-1);
    if (elect_one()) tma_wait_for_store_reads<0>();
  }

 private:
  using Sums = Fragment<Config::kTileN>;
  using Residual = ArrivingBox<>[kOutputColumns / kBoxColumns];

  // Nothing hides a shared tile's epilogue, and the two products that training keeps would triple its stores. So they
  // wait in registers, and leave under the next tile's products.
  static constexpr bool kHoldsBack = Config::kKeeps && Config::kGated && !Config::kPingPong && !Config::kBias;

  FUSEDOPS_INLINE int tile_row(int block) const {
    return ((Config::kPingPong ? 0 : index_) * kRowBlocks + block) * kWgmmaRows;
  }

  FUSEDOPS_INLINE int warp_in_block() const { return index_ * kWarpgroupWarps + warp_; }

  FUSEDOPS_INLINE int part() const { return Config::kSiblings ? part_ : 0; }
  FUSEDOPS_INLINE bool rotates() const { return Config::kRotaryDim > 0 && part() < 2; }
  FUSEDOPS_INLINE const EpilogueProblem& after() const { return params_.group.parts[part()].epilogue; }

  // The columns are a multiple of 8. A sibling that lacks the others' bias starts from zeros, as `up` does, and FP8
  // sums, which are scaled before they get theirs.
  FUSEDOPS_INLINE void start_from_bias(Sums (&sums)[kRowBlocks], int column) const {
    const u32* bias = static_cast<const u32*>(after().bias.data) + column / 2 + lane_in_quad();
    const bool adds_it = Config::kBias && after().bias.data != nullptr && Split::finishes(warp_in_block());
    const int columns = adds_it ? after().columns - column : 0;
#pragma unroll
    for (int i = 0; i < Config::kTileN / 2; i += 2) {
      const bool exists = Config::kBias && !Config::kFloat8 && column_of(i) < kOutputColumns && column_of(i) < columns;
      const float2 pair = unpack<Config::kType>(exists ? bias[column_of(i) / 2] : 0);
#pragma unroll
      for (Sums& block : sums) block[i] = pair.x, block[i + 1] = pair.y;
    }
#pragma unroll
    for (Sums& block : sums) pin(block);
  }

  // It arrives under the products.
  FUSEDOPS_INLINE void load_residual(Residual& residual, int first_row, int column) const {
    const auto row = [&](int half) {
      return static_cast<const Element<Config::kType>*>(after().residual.data) + column +
             min(first_row + lane_row() + 8 * half, int(after().rows) - 1) * after().residual.stride;
    };
#pragma unroll
    for (int box = 0; box < kOutputColumns / kBoxColumns; ++box) {
      residual[box].load({row(0), row(1)}, box * kBoxColumns, after().columns - column);
    }
  }

  FUSEDOPS_INLINE void load_tables(ArrivingTables& tables, int first_row) const {
    if constexpr (Config::kRotaryDim > 0) tables.load(params_.group.rotation, first_row, after().rows, rotates());
  }

  // Leaves the last step's products in flight, and returns the stage that they read.
  FUSEDOPS_INLINE Cursor<kStages> multiply(Sums (&sums)[kRowBlocks], int steps) {
    Cursor<kStages> previous;
    for (int step = 0; step < steps; ++step) {
      shared_.pipeline.wait_until_full(at_);
      const Stage& stage = shared_.stages[at_.stage()];
      const Descriptor x(shared_address(stage.x) + tile_row(0) * kBoxRowBytes);
      const Descriptor weights(shared_address(stage.weights), kWeightBoxBytes);
      Sums fresh[kRowBlocks];
      wgmma_begin();
#pragma unroll
      for (int depth = 0; depth < kTileDepth; depth += kWgmmaDepth) {
        const int along_row = depth * size_of(Config::kType);
        const u64 b = weights.at(Config::kTransposed ? depth * kBoxRowBytes : along_row);
#pragma unroll
        for (int block = 0; block < kRowBlocks; ++block) {
          const u64 a = x.at(block * kWgmmaRows * kBoxRowBytes + along_row);
          if constexpr (Config::kFloat8) {
            wgmma_float8((Config::kPromotes ? fresh : sums)[block], a, b, !Config::kPromotes || depth > 0);
          } else {
            wgmma<Config::kType, Config::kTransposed>(sums[block], a, b, true);
          }
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) shared_.pipeline.release<kCluster>(previous);
      if constexpr (Config::kPromotes) promote(sums, fresh);
      if constexpr (kHoldsBack) send_held(step);
      previous = at_;
      at_.advance();
    }
    return previous;
  }

  FUSEDOPS_INLINE static void promote(Sums (&sums)[kRowBlocks], Sums (&fresh)[kRowBlocks]) {
    wgmma_wait<0>();
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      pin(fresh[block]);
#pragma unroll
      for (int i = 0; i < Config::kTileN / 2; ++i) sums[block][i] += fresh[block][i];
    }
  }

  FUSEDOPS_INLINE static float result(const Sums& sums, int i) {
    const float y = activate<Config::kActivation, Config::kType>(sums[i]);
    if constexpr (Config::kGated) return y * sums[i + kOutputColumns / 2];
    return y;
  }

  FUSEDOPS_INLINE void finish(Sums& sums, const Residual& residual, const FragmentRotation& rotation, int row,
                              int column) {
#pragma unroll
    for (int box = 0; box < kOutputColumns; box += kBoxColumns) {
      // Without this branch the compiler computes every box before it sends the first, which spills and hides no store.
      if (!kHoldsBack && (column + box >= after().columns || row >= after().rows)) break;
      const int first = box / 2, up = first + kOutputColumns / 2;
      if (rotates() && box % kRotaryDim == 0) rotation.apply(params_.group.rotation, part(), sums + first);
      if constexpr (Config::kBackward) {
        const BoxBackward gradients(params_.group, sums + first, row, column + box);
        send(gradients.d_before, 0, row, column + box);
        if constexpr (Config::kBackwardGated) send(gradients.d_up, Params::kUp, row, column + box);
        continue;
      }
      Box own;
      if constexpr (Config::kKeeps) {
        Box& before = kHoldsBack ? held_[box / kBoxColumns] : own;
        round(before, [&](int i) { return float2{sums[first + i], sums[first + i + 1]}; });
        if constexpr (!kHoldsBack) send(before, Params::kBefore, row, column + box);
      }
      if constexpr (Config::kKeeps && Config::kGated) {
        Box& other = kHoldsBack ? held_[(kOutputColumns + box) / kBoxColumns] : own;
        round(other, [&](int i) { return float2{sums[up + i], sums[up + i + 1]}; });
        if constexpr (!kHoldsBack) send(other, Params::kUp, row, column + box);
      }
      if constexpr (Config::kResidual) residual[box / kBoxColumns].deal(own);
      round(own, [&](int i) {
        float2 y = {result(sums, first + i), result(sums, first + i + 1)};
        if constexpr (Config::kResidual) {
          const float2 added = unpack<Config::kType>(own[i / 2]);
          y = {y.x + added.x, y.y + added.y};
        }
        return y;
      });
      send(own, part(), row, column + box);
    }
    held_at_ = {row, 0, column};
  }

  template <class Pair>
  FUSEDOPS_INLINE static void round(Box& box, Pair pair) {
#pragma unroll
    for (int i = 0; i < kBoxColumns / 4; ++i) {
      const float2 values = pair(2 * i);
      box[i] = pack<Config::kType>(values.x, values.y);
    }
  }

  // Each warp sends its 16 rows out by itself, one box at a time, through its own pair of buffers.
  FUSEDOPS_INLINE void send(const Box& box, int result, int row, int column) {
    const u32 buffer = shared_address(shared_.output[warp_in_block()][buffer_]);
    buffer_ ^= 1;
    if (elect_one()) tma_wait_for_store_reads<kOutputBuffers - 1>();
    __syncwarp();
    store_box_rows(buffer, box);
    fence_async_reads();
    __syncwarp();
    if (elect_one()) tma_store(params_.results[result], buffer, column, row);
  }

  // Sends the held box whose turn this step is, or with a negative step all of them.
  FUSEDOPS_INLINE void send_held(int step) {
    constexpr int kStepsApart = 3;  // a shared tile has at least 16 steps
    if (held_at_.row < 0) return;
#pragma unroll
    for (int box = 0; box < kWeightBoxes; ++box) {
      if (step >= 0 && step != (box + 1) * kStepsApart) continue;
      const int offset = box * kBoxColumns;
      send(held_[box], offset < kOutputColumns ? Params::kBefore : Params::kUp, held_at_.row,
           held_at_.column + offset % kOutputColumns);
    }
  }

  const Params& params_;
  Shared& shared_;
  const int index_, warp_;
  Cursor<kStages> at_;
  int buffer_ = 0, part_ = 0;
  Box held_[kWeightBoxes];
  TileOrder::Origin held_at_ = {-1};
};

extern "C" __global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(Config::kThreads, 1)
    fusedops_linear_hopper(const __grid_constant__ Params params) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) {
    shared.pipeline.init(kCluster * kSharers * kWarpgroupWarps);
    fence_barrier_init();
    prefetch_map(params.x);
    prefetch_map(params.last_of_x);
    prefetch_map(params.weights[0]);
    prefetch_map(params.results[0]);
  }
  if constexpr (kClusterBlocks > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
  load_early_steps(params, shared, load_weights);
  prefetch_bias(params);
  wait_for_previous_kernel();
  load_early_steps(params, shared, load_x);

  const int warpgroup = uniform(threadIdx.x / kWarpgroupSize);
  if (warpgroup == 0) {
    shrink_registers<24>();
    if (is_producer()) produce(params, shared);
    __syncwarp();
  } else {
    grow_registers<240>();
    Consumer(params, shared, warpgroup - 1).run();
  }

  // A block must outlive its neighbours' last arrivals on its barriers.
  if constexpr (kCluster > 1) cluster_sync();
  if (kSplits > 1 && (warpgroup == 0 || warpgroup > kSharers)) cluster_sync();  // the others meet in `add_up`
}

}  // namespace fusedops
