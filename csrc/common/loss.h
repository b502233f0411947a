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
  bool only_log_sums;  // then the target's logit is not taken away
};

}  // namespace fusedops
