// Reductions over several warps.
#pragma once

#include "ptx/math.cuh"

namespace fusedops {

// Combines each of the values over aligned runs of kThreads threads, all of which get the result. Every thread of the
// block must call it. A slot has one barrier, so it may be used again only after another slot has been.
template <int kThreads, int kSlot, int kCount, class Combine>
FUSEDOPS_INLINE void reduce(float (&values)[kCount], Combine combine) {
  constexpr int kLanes = lesser(kThreads, kWarpSize), kWarps = kThreads / kLanes;
  const auto over_lanes = [&](int lanes) {
#pragma unroll
    for (int step = 1; step < lanes; step *= 2) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = combine(values[i], __shfl_xor_sync(kAllLanes, values[i], step));
    }
  };
  over_lanes(kLanes);
  if constexpr (kWarps > 1) {
    __shared__ __align__(16) float partial[Config::kThreads / kWarpSize][kCount];
    const int warp = threadIdx.x / kWarpSize;
#pragma unroll
    for (int i = 0; i < kCount && lane_index() == 0; ++i) partial[warp][i] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = partial[warp / kWarps * kWarps + lane_index() % kWarps][i];
    over_lanes(kWarps);
  }
}

}  // namespace fusedops
