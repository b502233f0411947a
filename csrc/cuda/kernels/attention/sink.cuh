// A sink is the score that a row's softmax starts from.
#pragma once

#include "common/attention.h"
#include "ptx/convert.cuh"
#include "ptx/math.cuh"

namespace fusedops {

struct Sink {
  float score;

  // Packed rows past the last offset have none.
  FUSEDOPS_INLINE static Sink of(const AttentionProblem& problem, int sample, int head) {
    if constexpr (Config::kSinks != Dtype::kNone) {
      const auto* sinks = static_cast<const Element<Config::kSinks>*>(problem.sinks.data);
      if (!Config::kPacked || sample < problem.batch)
        return {to_float<Config::kSinks>(sinks[problem.sinks.offset(0, head)])};
    }
    return {negative_infinity()};
  }

  // Relative to its own score, as a softmax has it.
  FUSEDOPS_INLINE float weight() const { return score == negative_infinity() ? 0.f : score - score + 1.f; }
};

}  // namespace fusedops
