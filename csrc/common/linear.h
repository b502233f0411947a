#pragma once

#include "common/types.h"

namespace fusedops {

enum class Activation : int { kNone, kRelu, kGelu, kGeluTanh, kSilu };

// The tanh form of GELU is x * sigmoid(x * (kGeluTanhLinear + kGeluTanhCubic * x^2)).
constexpr float kGeluTanhLinear = 1.5957691216057308f;
constexpr float kGeluTanhCubic = kGeluTanhLinear * 0.044715f;

// What follows the product:  y = activation(y + bias) * up + residual.  All operands have y's type.
struct EpilogueProblem {
  Rows y, bias, up, residual;
  Index rows;
  int columns;
  Activation activation;
};

// The product and its epilogue in one kernel. With `up_weight`, `up` is a second product of the same x.
struct LinearProblem {
  Rows x, weight, up_weight;
  bool weight_transposed;  // the weights' rows are [depth, columns] rather than [columns, depth]
  int depth;
  EpilogueProblem epilogue;
};

}  // namespace fusedops
