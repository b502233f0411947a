// A tensor argument, with its name for error messages.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "common/types.h"
#include "ops/shape.h"

namespace fusedops::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Library = torch::stable::detail::StableLibrary;

// kNone for every type that the kernels do not compute in.
Dtype dtype_of(ScalarType type);
const char* type_name(ScalarType type);

// A result's type travels as a number, as TYPE_NUMBERS in fusedops/ops/library.py has it. A ScalarType argument would
// not do: torch 2.11's AOTInductor hands a custom op the wrong one.
ScalarType type_numbered(int64_t number);

struct Operand {
  Operand() = default;
  Operand(const char* name, const Tensor& tensor);
  Operand(const char* name, const OptionalTensor& tensor) : Operand(tensor ? Operand(name, *tensor) : Operand()) {}

  explicit operator bool() const { return tensor.has_value(); }
  AtenTensorHandle handle() const { return tensor->get(); }
  int rank() const { return int(sizes.size()); }
  Index size(int axis) const { return sizes[axis < 0 ? axis + rank() : axis]; }
  Index stride(int axis) const { return strides[axis < 0 ? axis + rank() : axis]; }
  bool last_axis_is_dense() const { return size(-1) <= 1 || stride(-1) == 1; }

  // The elements from its first to its last.
  Index span() const;

  bool broadcasts_to(const Shape& shape) const;
  Operand broadcast(const Shape& shape) const;
  Operand view(const Shape& new_sizes, const Shape& new_strides, Index offset = 0) const;

  // The one stride that steps through the first `axes` axes together, if there is one.
  std::optional<Index> merged_stride(int axes) const;

  // With leading axes added up to four, and a stride of zero on every axis of size one.
  Strided strided() const;

  const char* name = "";
  OptionalTensor tensor;
  Shape sizes, strides;
  ScalarType type = ScalarType::Undefined;
  Dtype dtype = Dtype::kNone;
  void* data = nullptr;
};

}  // namespace fusedops::ops
