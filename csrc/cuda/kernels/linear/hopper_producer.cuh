// The loads of linear/hopper.cuh: x, the weights and the terms, step by step into the stages.
#pragma once

#include "linear/hopper_stages.cuh"
#include "ptx/tma.cuh"

namespace fusedops {

// The tile's other rows hold whatever was there, and their results are not stored.
FUSEDOPS_INLINE int rows_in(const Params& params, TileOrder::Origin origin) {
  return clamped(int(params.group.parts[0].epilogue.rows) - origin.row, 0, Config::kTileM);
}

// Where one step's boxes of a weight start.
struct Source {
  const TensorMap& map;
  int depth;
};

FUSEDOPS_INLINE void load_weights_from(const Params& params, Shared& shared, Cursor<kStages> at,
                                       TileOrder::Origin origin, Source weight, Source up_weight) {
  Barrier& done = shared.pipeline.expect(at, sizeof(Stage::weights) + rows_in(params, origin) * kBoxRowBytes);
#pragma unroll
  for (int own = 0; own < kWeightBoxes * kSlices / kCluster; ++own) {
    const int box = kSlices > 1 ? own : TileOrder::rank() * (kWeightBoxes / kCluster) + own;
    const int offset = box * Params::kWeightBoxRows, within = kSlices > 1 ? TileOrder::rank() * kSliceRows : 0;
    const TensorMap& map = offset < kOutputColumns ? weight.map : up_weight.map;
    const int depth = offset < kOutputColumns ? weight.depth : up_weight.depth;
    const int column = origin.column + offset % kOutputColumns;
    const int fast = Config::kTransposed ? column : depth, slow = (Config::kTransposed ? depth : column) + within;
    const u32 destination = shared_address(shared.stages[at.stage()].weights) + (offset + within) * kBoxRowBytes;
    if constexpr (kCluster == 1) {
      tma_load(destination, map, done, fast, slow);
    } else {
      tma_multicast<kCluster>(destination, map, done, fast, slow);
    }
  }
}

template <class Maps>
FUSEDOPS_INLINE void load_x_from(const Params& params, Shared& shared, Cursor<kStages> at, TileOrder::Origin origin,
                                 const Maps& maps, int depth) {
  const int rows = rows_in(params, origin);
  if (rows == 0) return;
  tma_load(shared_address(shared.stages[at.stage()].x), rows < Config::kTileM ? maps.last_of_x : maps.x,
           shared.pipeline.full(at), depth, origin.row);
}

FUSEDOPS_INLINE void load_weights(const Params& params, Shared& shared, Cursor<kStages> at, TileOrder::Origin origin,
                                  int depth) {
  load_weights_from(params, shared, at, origin, {params.weights[origin.part], depth}, {params.up_weight, depth});
}

FUSEDOPS_INLINE void load_x(const Params& params, Shared& shared, Cursor<kStages> at, TileOrder::Origin origin,
                            int depth) {
  load_x_from(params, shared, at, origin, params, depth);
}

template <class WithTerms>
FUSEDOPS_INLINE void load_terms(const WithTerms& params, Shared& shared, Cursor<kStages>& at,
                                TileOrder::Origin origin) {
  const int end = Config::kSiblings ? origin.part + 1 : params.group.term_count;
#pragma unroll 1
  for (int term = origin.part; term < end; ++term) {
    const auto& span = params.spans[term];
    const auto& maps = params.maps[term];
#pragma unroll 1
    for (int depth = 0; depth < span.depth; depth += kTileDepth, at.advance()) {
      shared.pipeline.wait_until_empty(at);
      if (!elect_one()) continue;
      load_weights_from(params, shared, at, origin, {maps.weight, span.start + depth},
                        {maps.weight, span.up_start + depth});
      load_x_from(params, shared, at, origin, maps, min(span.start, span.up_start) + depth);
    }
  }
}

// The whole warp walks the loops and one lane starts the copies, so that their arguments lie in uniform registers.
FUSEDOPS_INLINE bool is_producer() { return uniform(threadIdx.x / kWarpSize) == 0; }

// The steps whose weights are loaded before the wait for the previous kernel, and whose x follows after it.
FUSEDOPS_INLINE u32 early_steps(const Params& params) {
  return params.group.has_settled_weights ? min(kStages, steps_of(params).count) : 0;
}

template <class Load>
FUSEDOPS_INLINE void load_early_steps(const Params& params, Shared& shared, Load load) {
  if (early_steps(params) == 0 || !is_producer() || !elect_one()) return;
  const TileOrder::Origin origin = TileOrder(params.group).origin(TileOrder::first());
#pragma unroll 1
  for (u32 step = 0; step < early_steps(params); ++step)
    load(params, shared, {step}, origin, (steps_of(params).first + step) * kTileDepth);
}

// The first tile's products start from it. L2 needs no wait, since it also takes the previous kernel's writes.
FUSEDOPS_INLINE void prefetch_bias(const Params& params) {
  constexpr int kSectorColumns = 16;
  const int offset = (int(threadIdx.x) - kWarpgroupSize) * kSectorColumns;
  if (!Config::kBias || offset < 0 || offset >= kOutputColumns) return;
  const TileOrder::Origin origin = TileOrder(params.group).origin(TileOrder::first());
  const EpilogueProblem& after = params.group.parts[origin.part].epilogue;
  if (after.bias.data != nullptr && origin.column + offset < after.columns)
    prefetch_to_l2(static_cast<const Element<Config::kType>*>(after.bias.data) + origin.column + offset);
}

template <class AnyParams>
FUSEDOPS_INLINE void produce(const AnyParams& params, Shared& shared) {
  const TileOrder order(params.group);
  Cursor<kStages> at = {early_steps(params)};
  const Split::Steps steps = steps_of(params);
  const auto end = [&] { return kSplits == 1 ? depth_of(params) : (steps.first + steps.count) * kTileDepth; };
  int depth = (steps.first + at.count) * kTileDepth;
  for (u32 index = order.first(); index < order.count(); index += order.step(), depth = 0) {
    const TileOrder::Origin origin = order.origin(index);
    for (; depth < end(); depth += kTileDepth, at.advance()) {
      shared.pipeline.wait_until_empty(at);
      if (elect_one()) {
        load_weights(params, shared, at, origin, depth);
        load_x(params, shared, at, origin, depth);
      }
    }
    if constexpr (Config::kTerms) load_terms(params, shared, at, origin);
  }
}

}  // namespace fusedops
