// The experts' kernels that work row by row.
#include "cuda/launch/alignment.h"
#include "cuda/launch/experts.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kSum = {"experts/sum.cuh", "fusedops_experts_sum"};
constexpr Kernel kGateBackward = {"experts/gate_backward.cuh", "fusedops_experts_gate_backward"};
constexpr Kernel kChoose = {"experts/choose.cuh", "fusedops_experts_choose"};
constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

int vector_of(const ExpertSum& problem) {
  return widest_vector(kWidestAccess / size_of(problem.y.dtype), problem.width, {problem.rows, problem.y});
}

}  // namespace

Variant expert_sum_variant(const ExpertSum& problem) {
  return {kSum,
          kThreads,
          0,
          {{"kType", problem.y.dtype}, {"kWeights", problem.weights.dtype}, {"kVector", vector_of(problem)}}};
}

void expert_sum(const ExpertSum& problem, const Stream& stream) {
  const Index runs = Index(problem.routing.tokens) * (problem.width / vector_of(problem));
  stream.launch(expert_sum_variant(problem), ceil_div<Index>(runs, kThreads), problem);
}

Variant gate_backward_variant(const GateGradients& problem) {
  const Dtype dtype = problem.before.dtype;
  const int vector = widest_vector(kWidestAccess / size_of(dtype), problem.inner, {problem.d_inner, problem.before});
  Variant variant = {
      kGateBackward, kThreads, 0, {{"kType", dtype}, {"kWeights", problem.weights.dtype}, {"kVector", vector}}};
  describe_gate(variant, problem.gate);
  return variant;
}

void gate_backward(const GateGradients& problem, const Stream& stream) {
  stream.launch(gate_backward_variant(problem), ceil_div(problem.routing.pairs(), kWarps), problem);
}

Variant choice_variant(const Choice& problem) {
  const int lane_scores = power_of_two_at_least(ceil_div(problem.width, kWarpSize));
  return {kChoose,
          kThreads,
          0,
          {{"kType", problem.scores.dtype}, {"kWeights", problem.weights.dtype}, {"kLaneScores", lane_scores}}};
}

void choose(const Choice& problem, const Stream& stream) {
  stream.launch(choice_variant(problem), ceil_div<Index>(problem.rows, kWarps), problem);
}

}  // namespace fusedops::cuda
