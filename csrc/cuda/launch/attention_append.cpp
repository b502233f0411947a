#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kAppend = {"attention/append.cuh", "fusedops_attention_append"};
constexpr int kWarps = 4;

}  // namespace

Variant append_variant(const AppendProblem& problem) {
  const Dtype table = problem.pairs > 0 ? problem.cos.dtype : problem.k.dtype;
  return {kAppend, kWarps * kWarpSize, 0, {{"kType", problem.k.dtype}, {"kTable", table}}};
}

void append(const AppendProblem& problem, const Stream& stream) {
  stream.launch(append_variant(problem), ceil_div<Index>(problem.batch * problem.sample_moves(), kWarps), problem);
}

}  // namespace fusedops::cuda
