// Matrices of 8-bit numbers. Each row stands for its numbers times a scale.
#pragma once

#include "common/types.h"

namespace fusedops {

constexpr float kLargestFloat8 = 448.f;
constexpr int kFloat8Step = 16;  // the inputs of a product that reads 8 bits on a GPU are a multiple of this

// y = source * scale. The scales are a column, whose stride is zero if one serves all rows.
struct WideningProblem {
  Rows source, scale, y;
  Index rows;
  int width;
};

// A row is rounded to FP8 by a scale that takes its largest magnitude to FP8's. Libraries differ in two details.
struct RowScaling {
  bool rounds_scale;  // to the row's type
  bool lifts_zero;    // a largest magnitude of zero counts as one, where the row would else become NaN
};

// The rows in FP8, and their scales.
struct Float8Rows {
  Rows values;
  float* scales;
  RowScaling scaling;
};

}  // namespace fusedops
