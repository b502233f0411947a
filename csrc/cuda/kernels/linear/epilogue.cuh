// Bias, activation, gate and residual in one pass, after a product that the library made.
#pragma once

#include "linear/activation.cuh"
#include "ptx/launch.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Values = Vector<Config::kType, Config::kVector>;

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_linear_epilogue(const __grid_constant__ EpilogueProblem problem) {
  wait_for_previous_kernel();
  const Index index = Index(blockIdx.x) * Config::kThreads + threadIdx.x;
  const Index row = index / (problem.columns / Config::kVector);
  const Index column = index * Config::kVector - row * problem.columns;
  if (row >= problem.rows) return;

  const auto load = [&](const Rows& operand) { return Values::load(operand.data, row * operand.stride + column); };
  const Values y = load(problem.keeps() ? problem.before : problem.y);
  const Values bias = Config::kBias ? Values::load(problem.bias.data, column) : Values{};
  const Values up = Config::kGated ? load(problem.up) : Values{};
  const Values residual = Config::kResidual ? load(problem.residual) : Values{};

  float results[Config::kVector];
#pragma unroll
  for (int i = 0; i < Config::kVector; ++i) {
    results[i] = activate<Config::kActivation, Config::kType>(Config::kBias ? y[i] + bias[i] : y[i]);
    if constexpr (Config::kGated) results[i] *= up[i];
    if constexpr (Config::kResidual) results[i] += residual[i];
  }
  Values::round(results).store(problem.y.data, row * problem.y.stride + column);
}

}  // namespace fusedops
