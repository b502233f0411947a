#pragma once

#include "common/types.h"

namespace fusedops {

// losses[row] = logsumexp(logits[row]) - logits[row][target], or 0 where the target is `ignored`. With `weights`, the
// logits are then overwritten by the gradient of the weighted sum of the losses. A target out of range gives NaN.
struct LossProblem {
  Rows logits;
  const Index* targets;
  const float* weights;  // one a row, or null
  float* losses;
  Index rows, ignored;
  int classes;
  bool only_log_sums;  // `losses` then gets two numbers a row: the largest logit, and the rest of the log-sum-exp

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
