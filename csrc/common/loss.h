#pragma once

#include "common/types.h"

namespace fusedops {

// losses[row] = logsumexp(logits[row]) - logits[row][target], or 0 where the target is `ignored`. With `weights`, the
// logits are then overwritten by the gradient of the weighted sum of the losses. A target out of range gives NaN.
// Each logit is first scaled, and with a softcap then becomes softcap * tanh(logit / softcap).
struct LossProblem {
  Rows logits;
  const Index* targets;
  const float* weights;  // one a row, or null
  float* losses;
  Index rows, ignored;
  int classes;
  bool only_log_sums;  // `losses` then gets two numbers a row: the largest logit, and the rest of the log-sum-exp
  float scale = 1.f, softcap = 0.f;

  FUSEDOPS_INLINE bool is_squeezed() const { return scale != 1.f || softcap != 0.f; }

  // The derivative of a scaled and capped logit by the stored one.
  template <class Values>
  FUSEDOPS_INLINE Values slope_at(Values squeezed) const {
    const Values share = squeezed * (softcap == 0.f ? 0.f : 1.f / softcap);
    return softcap == 0.f ? Values{} + scale : (1.f - share * share) * scale;
  }

  FUSEDOPS_INLINE void store(Index row, float largest, float rest, float chosen) const {
    const bool counts = targets[row] != ignored;
    if (only_log_sums) {
      losses[2 * row] = counts ? largest : 0.f;
      losses[2 * row + 1] = counts ? rest : 0.f;
    } else {
      losses[row] = counts ? largest - chosen + rest : 0.f;
    }
  }
};

}  // namespace fusedops
