// A tensor as the ops see it: plain numbers, and a share in some memory of torch's. A view costs torch nothing.
#pragma once

#include <optional>

#include "ops/memory.h"
#include "ops/shape.h"

namespace fusedops::ops {

// kNone for every type that the kernels do not compute in.
Dtype dtype_of(ScalarType type);
Dtype stored_dtype(ScalarType type);  // which knows the 8-bit types too
const char* type_name(ScalarType type);

// A result's type travels as a number, as TYPE_NUMBERS in fusedops/ops/library.py has it. A ScalarType argument would
// not do: torch 2.11's AOTInductor hands a custom op the wrong one.
ScalarType type_numbered(int64_t number);

int device_of(AtenTensorHandle tensor);

// All that a `Tensor` would read of it, but for its device.
void append_layout(AtenTensorHandle tensor, std::vector<int64_t>& words);

class Tensor {
 public:
  Tensor() = default;  // an absent one
  explicit Tensor(Handle handle);

  // `op` is named if there is no room.
  static Tensor empty(const char* op, const Shape& sizes, const Shape& strides, ScalarType type, int device);

  // The same tensor, for torch. A run that hands one over before its end is not replayed.
  Handle handle() const;

  explicit operator bool() const { return bool(memory_); }
  int device() const { return memory_->device; }
  int rank() const { return int(sizes.size()); }
  Index size(int axis) const { return sizes[axis < 0 ? axis + rank() : axis]; }
  Index stride(int axis) const { return strides[axis < 0 ? axis + rank() : axis]; }
  bool last_axis_is_dense() const { return size(-1) <= 1 || stride(-1) == 1; }
  bool is_contiguous() const;

  // The elements from its first to its last.
  Index span() const { return span_of(sizes, strides); }

  // The addresses of the first of them, and past the last.
  std::pair<const char*, const char*> bytes() const {
    const char* first = static_cast<const char*>(data);
    return {first, first + span() * memory_->element_bytes};
  }

  const SharedMemory& memory() const { return memory_; }
  Index offset() const { return offset_; }
  bool is_made_by_a_run() const { return memory_->pool != nullptr; }

  Tensor view(const Shape& new_sizes, const Shape& new_strides, Index offset = 0) const;

  // FSDP and offloading leave a weight with its shape and no memory.
  void require_memory(const char* name) const;

  Shape sizes, strides;
  ScalarType type = ScalarType::Undefined;
  Dtype dtype = Dtype::kNone;
  void* data = nullptr;

 private:
  Tensor(SharedMemory memory, const Shape& sizes, const Shape& strides, Index offset, bool is_view);
  static Index span_of(const Shape& sizes, const Shape& strides);

  SharedMemory memory_;
  Index offset_ = 0;     // in elements, from the first of the memory's own tensor
  bool is_view_ = true;  // and so not that tensor
};

// `Tensor?` in a schema.
struct OptionalTensor : Tensor {
  OptionalTensor() = default;
  OptionalTensor(const Tensor& tensor) : Tensor(tensor) {}
};

}  // namespace fusedops::ops
