// Cross entropy of one row of logits a block. The second pass, which writes the gradient, finds the row in L2.
#pragma once

#include "common/loss.h"
#include "ptx/launch.cuh"
#include "tiles/reduce.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kVector = Config::kVector, kStep = Config::kThreads * kVector;
using Run = Vector<Config::kType, kVector>;

FUSEDOPS_INLINE float exponential(float x) {
  return Config::kType == Dtype::kFloat32 ? expf(x) : fast_exp2(x * kLog2E);
}

FUSEDOPS_INLINE float squeezed(const LossProblem& problem, float logit) {
  if constexpr (!Config::kSqueezed) return logit;
  const float cap = problem.softcap;
  return cap == 0.f ? logit * problem.scale : cap * tanhf(logit * (problem.scale / cap));
}

// Calls visit(values, column) for each of this thread's runs, with -inf past the last class. A run is aligned, and may
// reach past the row's end.
template <class Visit>
FUSEDOPS_INLINE void each_run(const LossProblem& problem, const void* row, int classes, Visit visit) {
  constexpr int kInFlight = 4;
  for (int first = threadIdx.x * kVector; first < classes; first += kInFlight * kStep) {
    Run runs[kInFlight];
#pragma unroll
    for (int r = 0; r < kInFlight; ++r) {
      if (first + r * kStep < classes) runs[r] = Run::load(row, first + r * kStep);
    }
#pragma unroll
    for (int r = 0; r < kInFlight && first + r * kStep < classes; ++r) {
      const int column = first + r * kStep;
      float values[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        values[i] = i < classes - column ? squeezed(problem, runs[r][i]) : negative_infinity();
      visit(values, column);
    }
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_linear_loss(const __grid_constant__ LossProblem problem) {
  wait_for_previous_kernel();
  auto* row = static_cast<Element<Config::kType>*>(problem.logits.data) + blockIdx.x * problem.logits.stride;
  const Index target = problem.targets[blockIdx.x];
  const bool ignored = target == problem.ignored, valid = target >= 0 && target < problem.classes;
  const float chosen = valid ? squeezed(problem, to_float<Config::kType>(row[target])) : -negative_infinity() * 0.f;

  constexpr float kLowest = -3.4e38f;  // finite, so that a run of -inf adds nothing
  float own = kLowest, sum[1] = {};
  each_run(problem, row, ignored ? 0 : problem.classes, [&](const float* values, int) {
    const float before = own;
#pragma unroll
    for (int i = 0; i < kVector; ++i) own = fmaxf(own, values[i]);
    sum[0] *= exponential(before - own);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum[0] += exponential(values[i] - own);
  });
  float largest[1] = {own};
  reduce<Config::kThreads, 0>(largest, [](float a, float b) { return fmaxf(a, b); });
  sum[0] *= exponential(own - largest[0]);
  reduce<Config::kThreads, 1>(sum, [](float a, float b) { return a + b; });
  if (threadIdx.x == 0) problem.store(blockIdx.x, largest[0], logf(sum[0]), chosen);

  if (problem.weights == nullptr) return;
  const float weight = problem.weights[blockIdx.x], share = valid ? weight / sum[0] : chosen;
  each_run(problem, row, problem.classes, [&](float* values, int column) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float gradient =
          fmaf(exponential(values[i] - largest[0]), share, column + i == int(target) ? -weight : 0.f);
      values[i] = ignored ? 0.f : Config::kSqueezed ? gradient * problem.slope_at(values[i]) : gradient;
    }
    Run::round(values).store(row, column);
  });
}

}  // namespace fusedops
