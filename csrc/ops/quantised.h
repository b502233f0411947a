// Operands in 8 bits: int8 or FP8, with a scale for each row or one for all.
#pragma once

#include "common/linear.h"
#include "ops/call.h"

namespace fusedops::ops {

// Arguments of the products for the rewrite.
struct Quantised {
  static std::string schema() {
    return ", Tensor? scale0=None, Tensor? scale1=None, Tensor? scale2=None, Tensor? x_scale=None, int dtype=0, "
           "bool fast_sums=False";
  }

  OptionalTensor scales[kMaxSiblings];  // of the weights, in their order
  OptionalTensor x_scale;
  int64_t dtype = 0;       // of the results, if x has a scale
  bool fast_sums = false;  // FP8 products may stay in the tensor cores' own short sums

  void take_from(Arguments& arguments) {
    for (OptionalTensor& scale : scales) arguments.take(scale);
    arguments.take(x_scale);
    arguments.take(dtype);
    arguments.take(fast_sums);
  }

  Call call(const char* op, const Operand& x) const {
    return x_scale ? Call(op, x, type_numbered(dtype)) : Call(op, x);
  }
};

// Gives the scale with an entry for each of the matrix's rows.
Operand checked_scale(const Call& call, const Operand& matrix, const Operand& scale);

// The matrix times its scales, in the call's type.
Operand widened(const Call& call, Operand matrix, Operand scale);

// out = x @ (weight * scale)^T + bias, for matrices on the CPU. It reads the weights as they lie, and suits a few rows.
void byte_product(const Call& call, Operand out, const Operand& x, Operand weight, Operand scale, Operand bias);

}  // namespace fusedops::ops
