// The passes around a product: the epilogue after the library's, the widening of an operand, and adapters' first
// products.
#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kEpilogue = {"linear/epilogue.cuh", "fusedops_linear_epilogue"};
constexpr Kernel kWiden = {"linear/widen.cuh", "fusedops_linear_widen"};
constexpr Kernel kLowRank = {"linear/low_rank.cuh", "fusedops_linear_low_rank"};
constexpr int kThreads = 256;

int vector_for(const EpilogueProblem& problem) {
  int vector = kWidestAccess / size_of(problem.y.dtype);
  const auto allows = [&] {
    return problem.columns % vector == 0 && is_aligned(problem.y, vector) && is_aligned(problem.bias, vector) &&
           is_aligned(problem.up, vector) && is_aligned(problem.residual, vector);
  };
  while (vector > 1 && !allows()) vector /= 2;
  return vector;
}

int vector_for(const WideningProblem& problem) {
  return widest_vector(kWidestRun, problem.width, {problem.source, problem.y});
}

}  // namespace

Variant epilogue_variant(const EpilogueProblem& problem) {
  return {kEpilogue,
          kThreads,
          0,
          {{"kType", problem.y.dtype},
           {"kVector", vector_for(problem)},
           {"kBias", problem.bias.dtype != Dtype::kNone},
           {"kActivation", problem.activation},
           {"kGated", problem.up.dtype != Dtype::kNone},
           {"kResidual", problem.residual.dtype != Dtype::kNone}}};
}

void epilogue(const EpilogueProblem& problem, const Stream& stream) {
  const Index vectors = problem.rows * (problem.columns / vector_for(problem));
  stream.launch(epilogue_variant(problem), ceil_div<Index>(vectors, kThreads), problem);
}

Variant widen_variant(const WideningProblem& problem) {
  return {kWiden,
          kThreads,
          0,
          {{"kType", problem.y.dtype}, {"kStored", problem.source.dtype}, {"kVector", vector_for(problem)}}};
}

void widen(const WideningProblem& problem, const Stream& stream) {
  const Index vectors = problem.rows * (problem.width / vector_for(problem));
  stream.launch(widen_variant(problem), ceil_div<Index>(vectors, kThreads), problem);
}

Variant low_rank_variant(const LowRankProblem& problem) {
  const auto& [first, second, third] = problem.adapters;
  return {
      kLowRank,
      kThreads,
      0,
      {{"kType", problem.x.dtype},
       {"kMatrix", first.a.dtype},
       {"kNormalises", problem.gain.dtype != Dtype::kNone},
       {"kVector", widest_vector(kWidestRun, problem.depth, {problem.x, problem.gain, first.a, second.a, third.a})}}};
}

void low_rank(const LowRankProblem& problem, const Stream& stream) {
  Index entries = 0;
  for (const LowRankProblem::Adapter& adapter : problem.adapters) entries += adapter.rank;
  stream.launch(low_rank_variant(problem), entries * problem.rows, problem);
}

}  // namespace fusedops::cuda
