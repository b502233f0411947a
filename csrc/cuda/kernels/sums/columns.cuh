// Adds up the workers' partial sums. A block takes 8 columns of one sum, and its threads share the workers.
#pragma once

#include "common/sums.h"
#include "ptx/launch.cuh"
#include "ptx/math.cuh"

namespace fusedops {

constexpr int kColumns = Config::kColumns, kWarps = Config::kThreads / kWarpSize;

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_column_sums(const __grid_constant__ ColumnSums problem) {
  wait_for_previous_kernel();
  const int sum = blockIdx.x % ColumnSums::kMaxSums;
  const int column = blockIdx.x / ColumnSums::kMaxSums * kColumns + threadIdx.x % kColumns;
  if (!problem.wants(sum)) return;

  float total = 0.f;
  const int workers = column < problem.columns ? problem.workers : 0;
#pragma unroll 16
  for (int worker = threadIdx.x / kColumns; worker < workers; worker += Config::kThreads / kColumns) {
    total += problem.partial(sum, worker)[column];
  }
#pragma unroll
  for (int step = kColumns; step < kWarpSize; step *= 2) total += __shfl_xor_sync(kAllLanes, total, step);
  __shared__ float totals[kWarps][kColumns];
  if (lane_index() < kColumns) totals[threadIdx.x / kWarpSize][lane_index()] = total;
  __syncthreads();
  if (threadIdx.x >= kColumns || column >= problem.columns) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) total += totals[warp][threadIdx.x];

  const Rows& result = problem.results[sum];
  if (result.dtype == Dtype::kFloat32) {
    static_cast<float*>(result.data)[column] = total;
  } else {
    static_cast<unsigned short*>(result.data)[column] =
        result.dtype == Dtype::kFloat16 ? from_float<Dtype::kFloat16>(total) : from_float<Dtype::kBFloat16>(total);
  }
}

}  // namespace fusedops
