// A router's top-k, with the softmax before it and the division after. A warp takes one row, and lane i its ith choice.
#pragma once

#include "common/experts.h"
#include "ptx/launch.cuh"
#include "ptx/math.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_experts_choose(const __grid_constant__ Choice problem) {
  wait_for_previous_kernel();
  const Index row = Index(blockIdx.x) * (Config::kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (row >= problem.rows) return;
  const auto score_at = [&](int index) {
    return Vector<Config::kType, 1>::load(problem.scores.data, row * problem.scores.stride + index)[0];
  };

  float scores[Config::kLaneScores];
  u64 keys[Config::kLaneScores];
#pragma unroll
  for (int i = 0; i < Config::kLaneScores; ++i) {
    const int index = i * kWarpSize + lane_index();
    scores[i] = index < problem.width ? score_at(index) : negative_infinity();
    keys[i] = index < problem.width ? Choice::key_of(scores[i], __float_as_uint(scores[i]), index) : 0;
  }

  int own = 0;
  u64 last = ~0ull;
  for (int choice = 0; choice < problem.chosen; ++choice) {
    u64 best = 0;
#pragma unroll
    for (const u64 key : keys) best = key < last || choice == 0 ? max(best, key) : best;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) best = max(best, __shfl_xor_sync(kAllLanes, best, step));
    last = best;
    if (choice == lane_index()) own = ~u32(best);
  }

  const bool has_choice = lane_index() < problem.chosen;
  float weight = score_at(own);
  if (problem.softmax) {
    const float largest = __shfl_sync(kAllLanes, weight, 0);
    weight = has_choice ? expf(weight - largest) : 0.f;
    float total = 0.f;
#pragma unroll
    for (const float score : scores) total += expf(score - largest);
    weight /= lane_sum<kWarpSize>(problem.normalise ? weight : total);
  }
  if (!has_choice) return;
  problem.indices[row * problem.chosen + lane_index()] = own;
  Vector<Config::kWeights, 1>::round(&weight).store(problem.weights.data, row * problem.chosen + lane_index());
}

}  // namespace fusedops
