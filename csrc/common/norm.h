#pragma once

#include "common/dropout.h"
#include "common/quantised.h"
#include "common/sums.h"

namespace fusedops {

// Which of an operand's rows goes with a row of x. It has one for all, or for each sample, position or token.
struct Sharing {
  unsigned every, count;

  FUSEDOPS_INLINE constexpr bool varies() const { return count > 1; }
  FUSEDOPS_INLINE constexpr Index row_for(Index row) const { return varies() ? unsigned(row) / every % count : 0; }
};

// Rotary embedding of each head of a row, whose channels (2i, 2i + 1) are a pair. The tables have an entry for each.
struct RowRotation {
  Rows cos, sin;
  Sharing sharing;
  unsigned pairs;
};

// total = dropout(x) * gate + residual, rounded to total's type
// y = normalise(total) * (weight + weight_offset) + bias
struct NormProblem {
  Rows x, residual;
  Rows weight, bias;
  Rows y;      // may be x
  Rows total;  // always has a type; its data is null when nobody reads it
  Index rows;
  int width;
  float eps;
  bool centered;  // LayerNorm subtracts the mean, RMSNorm does not
  float weight_offset;
  Dropout dropout;
  Rows y_copy;         // if present, y once more in another type, as a linear under autocast reads it
  Float8Rows rounded;  // on Hopper, if present, y goes here instead
  Rows gate;
  Sharing of_weight, of_bias, of_gate;
  RowRotation rotation;  // of y, and only where a GPU's thread holds whole pairs
};

// The row's mean and variance are worked out again from `total`, which costs less than storing them.
struct NormGradients {
  Rows total, weight;
  Rows dy, d_total;     // the second is absent if nothing read the total
  Rows dx, d_residual;  // the second is absent unless dropout, a gate or its type sets it apart from dx
  ColumnSums sums;      // of the weight and the bias
  Index rows;
  float eps;
  bool centered;
  float weight_offset;
  Dropout dropout;
  Rows dy_copy;  // if present, it is added to dy
  Rows gate;
  Sharing of_weight, of_gate;
};

}  // namespace fusedops
