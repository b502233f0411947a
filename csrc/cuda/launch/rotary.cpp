#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kRotary = {"rotary/rotary.cuh", "fusedops_rotary"};
constexpr int kThreads = 256;

// The widest of 16 and 8 bytes that every tensor allows, or else single elements.
int vector_for(const RotaryProblem& problem) {
  const auto allows = [&problem](int vector) {
    for (const RotaryOperand& operand : problem.operands) {
      for (const Strided& tensor : {operand.in, operand.out, operand.cos, operand.sin}) {
        if (!is_aligned(tensor, vector)) return false;
      }
      if (operand.pairs % vector != 0 || !is_aligned(operand.gain, vector)) return false;
    }
    return problem.channels % vector == 0;
  };
  const int widest = kWidestAccess / size_of(problem.operands[0].in.dtype);
  return allows(widest) ? widest : allows(widest / 2) ? widest / 2 : 1;
}

int row_threads_for(const RotaryProblem& problem, int vector) {
  return lesser(power_of_two_at_least(ceil_div(problem.channels, 2 * vector)), kWarpSize);
}

}  // namespace

Variant rotary_variant(const RotaryProblem& problem) {
  const auto& [q, k, v] = problem.operands;
  const int vector = vector_for(problem);
  return {kRotary,
          kThreads,
          0,
          {{"kIn", q.in.dtype},
           {"kQueryOut", q.out.dtype},
           {"kKeyOut", (k.rows() > 0 ? k : q).out.dtype},
           {"kTable", q.cos.dtype},
           {"kGain", q.gain.dtype},
           {"kCaches", k.cached},
           {"kInterleaved", problem.interleaved},
           {"kPerChannel", problem.per_channel},
           {"kVector", vector},
           {"kRowThreads", row_threads_for(problem, vector)}}};
}

void rotary(const RotaryProblem& problem, const Stream& stream) {
  const Index block_rows = kThreads / row_threads_for(problem, vector_for(problem));
  Index blocks = 0;
  for (const RotaryOperand& operand : problem.operands) blocks += ceil_div(operand.rows(), block_rows);
  stream.launch(rotary_variant(problem), blocks, problem);
}

}  // namespace fusedops::cuda
