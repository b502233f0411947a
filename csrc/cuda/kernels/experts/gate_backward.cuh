// The gate's backward, and the gradient of a pair's weight. A warp takes one pair.
#pragma once

#include "experts/gate.cuh"
#include "ptx/launch.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kVector = Config::kVector;
using Run = Vector<Config::kType, kVector>;

// Where the gate and the `up` of a run's ith channel lie, within two runs of the product.
FUSEDOPS_INLINE constexpr int gate_at(int i) { return Config::kInterleaved ? 2 * i : i; }
FUSEDOPS_INLINE constexpr int up_at(int i) { return Config::kInterleaved ? 2 * i + 1 : kVector + i; }

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_experts_gate_backward(const __grid_constant__ GateGradients problem) {
  wait_for_previous_kernel();
  const Index pair = Index(blockIdx.x) * (Config::kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (pair >= problem.routing.pairs()) return;
  const Gate& gate = problem.gate;
  const float weight = Vector<Config::kWeights, 1>::load(problem.weights.data, pair)[0];
  const int inner = problem.routing.expert_of(pair) < 0 ? 0 : problem.inner;

  float d_weight = 0.f;
#pragma unroll 2
  for (int channel = lane_index() * kVector; channel < inner; channel += kWarpSize * kVector) {
    const int columns[2] = {gate_at(channel), Config::kInterleaved ? gate_at(channel) + kVector : inner + channel};
    const Run d_inner = Run::load(problem.d_inner.data, pair * problem.d_inner.stride + channel);
    Run before[2] = {};
#pragma unroll
    for (int i = 0; i < 1 + Config::kHasUp; ++i)
      before[i] = Run::load(problem.before.data, pair * problem.before.stride + columns[i]);

    float d_before[2 * kVector], weighted[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float x = before[gate_at(i) / kVector][gate_at(i) % kVector],
                  up = before[up_at(i) / kVector][up_at(i) % kVector];
      const float limited = limited_gate(gate, x), factor = up_factor(gate, up), outer = weight * d_inner[i];
      const float activated = activate<Config::kActivation, Config::kType>(limited);
      const float d_gate = through_activation<Config::kActivation, Config::kType>(outer * factor, limited);
      d_before[gate_at(i)] = Config::kLimits && x > gate.limit ? 0.f : d_gate;
      d_before[up_at(i)] = Config::kLimits && fabsf(up) > gate.limit ? 0.f : outer * activated;
      weighted[i] = weight * (activated * factor);
      d_weight = fmaf(d_inner[i], activated * factor, d_weight);
    }
#pragma unroll
    for (int i = 0; i < 1 + Config::kHasUp; ++i) {
      Run::round(d_before + i * kVector).store(problem.d_before.data, pair * problem.d_before.stride + columns[i]);
    }
    Run::round(weighted).store(problem.weighted.data, pair * problem.weighted.stride + channel);
  }
  d_weight = lane_sum<kWarpSize>(d_weight);
  if (lane_index() == 0) problem.d_weights[pair] = d_weight;
}

}  // namespace fusedops
