// A tensor argument, with its name for error messages.
#pragma once

#include "ops/tensor.h"

namespace fusedops::ops {

struct Operand : Tensor {
  Operand() = default;
  Operand(const char* name, Tensor tensor) : Tensor(std::move(tensor)), name(name) {
    if (*this) require_memory(name);
  }

  bool broadcasts_to(const Shape& shape) const;
  Operand broadcast(const Shape& shape) const;
  Operand view(const Shape& new_sizes, const Shape& new_strides, Index offset = 0) const {
    return {name, Tensor::view(new_sizes, new_strides, offset)};
  }

  // The one stride that steps through the first `axes` axes together, if there is one.
  std::optional<Index> merged_stride(int axes) const;

  // With leading axes added up to four, and a stride of zero on every axis of size one.
  Strided strided() const;

  const char* name = "";
};

}  // namespace fusedops::ops
