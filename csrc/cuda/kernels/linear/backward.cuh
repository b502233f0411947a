// The backward of an activation and its gate, with the sums that are the biases' gradients. A thread takes one run of
// columns in each of its worker's rows.
#pragma once

#include "linear/activation.cuh"
#include "ptx/launch.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kVector = Config::kVector;
constexpr int kRowsAtOnce = Config::kSums ? 2 : 1;
using Values = Vector<Config::kType, kVector>;

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1024 / Config::kThreads)
    fusedops_linear_activation_backward(const __grid_constant__ ActivationGradients problem) {
  wait_for_previous_kernel();
  const Index index = Index(blockIdx.x) * Config::kThreads + threadIdx.x;
  const int workers = problem.sums.workers;
  const Index worker = index / (problem.sums.columns / kVector),
              column = index * kVector - worker * problem.sums.columns;
  if (worker >= workers) return;

  float sums[ColumnSums::kMaxSums][kVector] = {};
  for (Index first = worker; first < problem.rows; first += kRowsAtOnce * workers) {
    Values dy[kRowsAtOnce], before[kRowsAtOnce], up[kRowsAtOnce];
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const Index row = min(first + r * workers, problem.rows - 1);
      dy[r] = Values::load(problem.dy.data, row * problem.dy.stride + column);
      before[r] = Values::load(problem.before.data, row * problem.before.stride + column);
      if constexpr (Config::kGated) up[r] = Values::load(problem.up.data, row * problem.up.stride + column);
    }
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const Index row = first + r * workers;
      if (row >= problem.rows) break;
      float d_before[kVector], d_up[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float outer = Config::kGated ? dy[r][i] * up[r][i] : dy[r][i];
        sums[0][i] += d_before[i] = through_activation<Config::kActivation, Config::kType>(outer, before[r][i]);
        sums[1][i] += d_up[i] = dy[r][i] * activate<Config::kActivation, Config::kType>(before[r][i]);
      }
      if (Config::kActivation != Activation::kNone || problem.d_before.data != nullptr) {
        Values::round(d_before).store(problem.d_before.data, row * problem.d_before.stride + column);
      }
      if constexpr (Config::kGated) Values::round(d_up).store(problem.d_up.data, row * problem.d_up.stride + column);
    }
  }
#pragma unroll
  for (int sum = 0; Config::kSums && sum < 1 + Config::kGated; ++sum) {
    Vector<Dtype::kFloat32, kVector>::round(sums[sum]).store(problem.sums.partial(sum, worker), column);
  }
}

}  // namespace fusedops
