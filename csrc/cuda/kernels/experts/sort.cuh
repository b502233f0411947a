// Lists the pairs expert by expert, each expert's in their own order, and cuts that list into the products' work.
//
// Each warp takes a stretch of pairs. With several blocks, a first launch only counts each block's.
#pragma once

#include "launch_params.h"
#include "ptx/launch.cuh"
#include "ptx/math.cuh"

namespace fusedops {

constexpr int kWarps = Config::kThreads / kWarpSize;

// Replaces each of `count` values by the sum of those before it, and writes the total after them. One warp calls it.
FUSEDOPS_INLINE void scan(int* values, int count) {
  int before = 0;
  for (int at = lane_index(); at - lane_index() < count; at += kWarpSize) {
    const int own = at < count ? values[at] : 0;
    int sum = own;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, sum, step);
      if (lane_index() >= step) sum += earlier;
    }
    if (at < count) values[at] = before + sum - own;
    before += __shfl_sync(kAllLanes, sum, kWarpSize - 1);
  }
  if (lane_index() == 0) values[count] = before;
}

// Calls visit(pair, place) for the warp's pairs. `places` go up by one for each pair of their expert.
template <class Visit>
FUSEDOPS_INLINE void walk(const Routing& routing, int* places, Visit visit) {
  constexpr int kAtOnce = 4;  // loaded together
  const int stretch = ceil_div(routing.pairs(), int(gridDim.x) * kWarps);
  const int first = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * stretch,
            end = min(first + stretch, routing.pairs());
  for (int start = first; start < end; start += kAtOnce * kWarpSize) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = start + i * kWarpSize + lane_index();
      experts[i] = pair < end ? routing.expert_of(pair) : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int expert = experts[i];
      const u32 alike = __match_any_sync(kAllLanes, expert), earlier = alike & ((1u << lane_index()) - 1);
      if (expert >= 0) visit(start + i * kWarpSize + lane_index(), places[expert] + __popc(earlier));
      __syncwarp();
      if (expert >= 0 && earlier == 0) places[expert] += __popc(alike);
      __syncwarp();
    }
  }
}

FUSEDOPS_INLINE void cut_into_tiles(const SortParams& params, const int* starts, const int* first_tiles) {
  const int experts = params.routing.experts, tile_rows = params.tile_rows;
  for (int expert = threadIdx.x; expert < experts; expert += Config::kThreads) {
    for (int tile = first_tiles[expert]; tile < first_tiles[expert + 1]; ++tile) {
      const int above = (tile - first_tiles[expert]) / Group::kMaxTiles * Group::kMaxTiles;
      const int first = starts[expert] + above * tile_rows;
      const int rows = min(starts[expert + 1] - first, Group::kMaxTiles * tile_rows);
      params.sorted.groups[tile] = {expert, first, rows, first_tiles[expert] + above};
    }
  }
  for (int tile = first_tiles[experts] + threadIdx.x; tile < params.sorted.group_count; tile += Config::kThreads) {
    params.sorted.groups[tile] = {-1};
  }
}

// The largest first, so that blocks which take the work in rotation end together.
FUSEDOPS_INLINE void order_by_size(const SortParams& params, const int* starts) {
  for (int expert = threadIdx.x; expert < params.routing.experts; expert += Config::kThreads) {
    const int rows = starts[expert + 1] - starts[expert];
    int rank = 0;
    for (int other = 0; other < params.routing.experts; ++other) {
      rank += starts[other + 1] - starts[other] + (other < expert) > rows;
    }
    params.sorted.groups[rank] = {expert, starts[expert], rows, rank};
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_experts_sort(const __grid_constant__ SortParams params) {
  __shared__ int places[kWarps][kMaxExperts], starts[kMaxExperts + 1], first_tiles[kMaxExperts + 1];
  const Routing& routing = params.routing;
  const int warp = threadIdx.x / kWarpSize;
  for (int expert = lane_index(); expert < routing.experts; expert += kWarpSize) places[warp][expert] = 0;
  __syncwarp();
  wait_for_previous_kernel();
  walk(routing, places[warp], [](int, int) {});
  __syncthreads();

  // Each warp's counts become its first places within their experts.
  for (int expert = threadIdx.x; expert < routing.experts; expert += Config::kThreads) {
    int place = 0, total = 0;
    const int counted = params.only_counts || gridDim.x == 1 ? 0 : gridDim.x;
#pragma unroll 16
    for (int block = 0; block < counted; ++block) {
      const int count = params.counts[block * routing.experts + expert];
      total += count;
      place += block < blockIdx.x ? count : 0;
    }
#pragma unroll
    for (int each = 0; each < kWarps; ++each) {
      const int count = places[each][expert];
      places[each][expert] = place;
      place += count;
    }
    if (params.only_counts) params.counts[blockIdx.x * routing.experts + expert] = place;
    starts[expert] = gridDim.x > 1 ? total : place;
    first_tiles[expert] = ceil_div(starts[expert], max(params.tile_rows, 1));
  }
  if (params.only_counts) return;
  __syncthreads();
  if (warp < 2) scan(warp == 0 ? starts : first_tiles, routing.experts);
  __syncthreads();

  for (int expert = lane_index(); expert < routing.experts; expert += kWarpSize) places[warp][expert] += starts[expert];
  __syncwarp();
  walk(routing, places[warp], [&](int pair, int place) {
    params.sorted.pairs[place] = pair;
    params.sorted.tokens[place] = pair / routing.chosen;
  });
  if (blockIdx.x > 0) return;
  if (params.tile_rows > 0) {
    cut_into_tiles(params, starts, first_tiles);
  } else {
    order_by_size(params, starts);
  }
}

}  // namespace fusedops
