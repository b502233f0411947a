#pragma once

#include "common/types.h"

namespace fusedops {

// total = x + residual, rounded to total's type;  y = normalise(total) * (weight + weight_offset) + bias
struct NormProblem {
  Rows x, residual;
  Rows weight, bias;  // one row each
  Rows y;
  Rows total;  // always has a type; its data is null when nobody reads it
  Index rows;
  int width;
  float eps;
  bool centered;  // LayerNorm subtracts the mean, RMSNorm does not
  float weight_offset;
};

}  // namespace fusedops
