#pragma once

#include "common/dropout.h"
#include "common/quantised.h"
#include "common/sums.h"

namespace fusedops {

// total = dropout(x) + residual, rounded to total's type;  y = normalise(total) * (weight + weight_offset) + bias
struct NormProblem {
  Rows x, residual;
  Rows weight, bias;  // one row each
  Rows y;             // may be x
  Rows total;         // always has a type; its data is null when nobody reads it
  Index rows;
  int width;
  float eps;
  bool centered;  // LayerNorm subtracts the mean, RMSNorm does not
  float weight_offset;
  Dropout dropout;
  Rows y_copy;         // if present, y once more in another type, as a linear under autocast reads it
  Float8Rows rounded;  // on Hopper, if present, y goes here instead
};

// The row's mean and variance are worked out again from `total`, which costs less than storing them.
struct NormGradients {
  Rows total, weight;
  Rows dy, d_total;     // the second is absent if nothing read the total
  Rows dx, d_residual;  // the second is absent unless dropout or its type sets it apart from dx
  ColumnSums sums;      // of the weight and the bias
  Index rows;
  float eps;
  bool centered;
  float weight_offset;
  Dropout dropout;
  Rows dy_copy;  // if present, it is added to dy
};

}  // namespace fusedops
