// Running a norm, for the norm ops and for the ops that take one in.
#pragma once

#include "common/quantised.h"
#include "ops/call.h"

namespace fusedops::ops {

struct NormOptions {
  double eps;
  bool centered;
  bool keep_total = false;
  std::optional<ScalarType> type = std::nullopt;  // of y; by default the total's
  double dropout_p = 0.0;
  double weight_offset = 0.0;
  OptionalTensor seed = {};
  std::optional<ScalarType> copy_type = std::nullopt;  // of a second y
  bool overwrites_x = false;                           // with y, so x must be dense and have its type
  Float8Rows rounded = {};                             // if present, it takes the place of y
};

struct Normed {
  Operand y, total, y_copy;

  std::tuple<Tensor, Tensor> both() const { return {y, total}; }
};

void require_eps(const Call& call, double eps);

// Checks the operands too.
Normed run_norm(const Call& call, Operand x, Operand residual, Operand weight, Operand bias,
                const NormOptions& options);

}  // namespace fusedops::ops
