// Numbers the kept tokens. Each block counts those before its own share by itself, so that none waits for another.
#pragma once

#include "common/kept_rows.h"
#include "ptx/launch.cuh"
#include "ptx/math.cuh"

namespace fusedops {

static_assert(Config::kThreads == kWarpSize * kWarpSize);

FUSEDOPS_INLINE int sum_through_lane(int value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

struct Scan {
  int through_thread, total;
};

FUSEDOPS_INLINE Scan scan_block(int value) {
  __shared__ int warp_totals[kWarpSize];
  const int warp = threadIdx.x / kWarpSize, within = sum_through_lane(value);
  __syncthreads();  // the last scan's totals have been read
  if (lane_index() == kWarpSize - 1) warp_totals[warp] = within;
  __syncthreads();
  const int total = warp_totals[lane_index()], through_warp = sum_through_lane(total);
  return {__shfl_sync(kAllLanes, through_warp - total, warp) + within,
          __shfl_sync(kAllLanes, through_warp, kWarpSize - 1)};
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_attention_kept_rows(const __grid_constant__ KeptRowsProblem problem) {
  wait_for_previous_kernel();
  const int share = ceil_div<int>(problem.tokens, gridDim.x);
  const int first = min(int(blockIdx.x) * share, problem.tokens), end = min(first + share, problem.tokens);
  int earlier = 0;
#pragma unroll 8
  for (int token = threadIdx.x; token < first; token += Config::kThreads) earlier += problem.keeps(token);
  int count = scan_block(earlier).total;

  for (int round = first; round < end; round += Config::kThreads) {
    const int token = round + threadIdx.x;
    const Scan scan = scan_block(token < end && problem.keeps(token));
    if (token < end) problem.place(token, count + scan.through_thread);
    count += scan.total;
  }
}

}  // namespace fusedops
