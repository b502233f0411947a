// The first products of a few rows' adapters. A block makes one entry: one row of x times one row of a matrix.
#pragma once

#include "common/linear.h"
#include "ptx/launch.cuh"
#include "ptx/shared.cuh"
#include "tiles/reduce.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kRun = Config::kVector, kStep = Config::kThreads * kRun;

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_linear_low_rank(const __grid_constant__ LowRankProblem problem) {
  const int row = blockIdx.x % problem.rows;
  int index = 0, entry = blockIdx.x / problem.rows;
  for (; entry >= problem.adapters[index].rank; ++index) entry -= problem.adapters[index].rank;
  const LowRankProblem::Adapter& adapter = problem.adapters[index];
  const auto* a = static_cast<const Element<Config::kMatrix>*>(adapter.a.data) + entry * adapter.a.stride;
  for (int depth = threadIdx.x * kRun; depth < problem.depth; depth += kStep) prefetch_to_l2(a + depth);
  wait_for_previous_kernel();

  enum { kProduct, kSquares };
  float sums[2] = {};
#pragma unroll 4
  for (int depth = threadIdx.x * kRun; depth < problem.depth; depth += kStep) {
    const auto x = Vector<Config::kType, kRun>::load(problem.x.data, row * problem.x.stride + depth);
    const auto weights = Vector<Config::kMatrix, kRun>::load(a, depth);
    Vector<Config::kType, kRun> gain;
    if constexpr (Config::kNormalises) gain = gain.load(problem.gain.data, depth);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float input = Config::kNormalises ? x[i] * (gain[i] + problem.gain_offset) : x[i];
      sums[kProduct] = fmaf(input, weights[i], sums[kProduct]);
      sums[kSquares] = fmaf(x[i], x[i], sums[kSquares]);
    }
  }
  reduce<Config::kThreads, 0>(sums, [](float a, float b) { return a + b; });
  const float factor = Config::kNormalises ? rsqrtf(sums[kSquares] / problem.depth + problem.eps) : 1.f;
  if (threadIdx.x == 0)
    static_cast<float*>(adapter.low.data)[row * adapter.low.stride + entry] = sums[kProduct] * factor * adapter.scale;
}

}  // namespace fusedops
