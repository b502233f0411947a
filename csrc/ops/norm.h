// Running a norm, for the norm ops and for the ops that take one in.
#pragma once

#include "common/norm.h"
#include "ops/call.h"

namespace fusedops::ops {

// The arguments that end the schema of a norm for the rewrite. Each has x's channels, and broadcasts over its rows.
struct Modulation {
  OptionalTensor gate;          // multiplies x, before the residual is added
  OptionalTensor scale, shift;  // in place of the weight and the bias

  void take_from(Arguments& arguments) {
    for (OptionalTensor* tensor : {&gate, &scale, &shift}) arguments.take(*tensor);
  }
};

// For a schema that ends in those.
void define_norm(torch::stable::detail::StableLibrary& library, const std::string& start, const char* results);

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
  const Modulation* modulation = nullptr;
  const RowRotation* rotation = nullptr;  // a GPU's kernel makes it if it can
};

struct Normed {
  Operand y, total, y_copy;
  bool is_rotated;

  std::tuple<Tensor, Tensor> both() const { return {y, total}; }
};

void require_eps(const Call& call, double eps);

// Checks an operand that broadcasts to this shape over its rows, and makes it a view of its distinct rows.
Sharing share_rows(const Call& call, Operand& operand, const Shape& shape);

// Checks the operands too.
Normed run_norm(const Call& call, Operand x, Operand residual, Operand weight, Operand bias,
                const NormOptions& options);

}  // namespace fusedops::ops
