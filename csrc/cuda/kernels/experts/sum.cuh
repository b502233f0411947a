// Each token's weighted sum over its experts. A thread makes one run of channels.
#pragma once

#include "common/experts.h"
#include "ptx/launch.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Run = Vector<Config::kType, Config::kVector>;

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_experts_sum(const __grid_constant__ ExpertSum problem) {
  constexpr int kAtOnce = 4;  // loaded together
  wait_for_previous_kernel();
  const Routing& routing = problem.routing;
  const Index index = Index(blockIdx.x) * Config::kThreads + threadIdx.x, runs = problem.width / Config::kVector;
  const Index token = index / runs, column = index % runs * Config::kVector;
  if (token >= routing.tokens) return;

  float sums[Config::kVector] = {};
  for (int first = 0; first < routing.chosen; first += kAtOnce) {
    Run rows[kAtOnce];
    float weights[kAtOnce];
    bool counts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pair = token * routing.chosen + min(first + i, routing.chosen - 1);
      rows[i] = Run::load(problem.rows.data, pair * problem.rows.stride + column);
      counts[i] = routing.expert_of(pair) >= 0 && first + i < routing.chosen;
      weights[i] = 1.f;
      if constexpr (Config::kWeights != Dtype::kNone)
        weights[i] = Vector<Config::kWeights, 1>::load(problem.weights.data, pair)[0];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * Config::kVector; ++i) {
      const int choice = i / Config::kVector, channel = i % Config::kVector;
      if (counts[choice]) sums[channel] = fmaf(weights[choice], rows[choice][channel], sums[channel]);
    }
  }
  Run::round(sums).store(problem.y.data, token * problem.y.stride + column);
}

}  // namespace fusedops
