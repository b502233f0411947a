// One call of an op: its checks, its outputs, and the device that it runs on.
#pragma once

#include <functional>
#include <sstream>
#include <stdexcept>

#include "common/library.h"
#include "cuda/runtime/stream.h"
#include "ops/entry.h"
#include "ops/operand.h"

namespace fusedops::ops {

// torch's, for this thread.
cuda::Stream current_stream(int device);

class Call {
 public:
  // `first` sets the device, and must have a type that the kernels compute in.
  Call(const char* op, const Operand& first, bool floating = true);

  // For a `first` in 8 bits, which stands for numbers of this type.
  Call(const char* op, const Operand& first, ScalarType type) : Call(op, first, false) { type_ = type; }

  // Raises a ValueError, "op: parts...", unless the condition holds.
  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    if (condition) return;
    std::ostringstream message;
    ((message << op_ << ": ") << ... << parts);
    throw std::invalid_argument(message.str());
  }

  // These pass an absent operand.
  void require_on_device(const Operand& operand) const;
  void require_floating(const Operand& operand) const;
  void require_like_first(const Operand& operand) const;  // the same device and type
  void require_shape(const Operand& operand, const Shape& shape) const;

  // A size that the kernels hold in an int.
  int bounded(Index size, const char* what, Index limit = 1 << 30) const {
    require(size <= limit, what, " is ", size, ", past the limit of ", limit);
    return int(size);
  }

  Operand empty(const Shape& sizes, const Shape& strides, ScalarType type) const {
    return {"the result", Tensor::empty(op_, sizes, strides, type, device_)};
  }
  Operand empty(const Shape& sizes, ScalarType type) const { return empty(sizes, sizes.dense_strides(), type); }
  Operand zeros(const Shape& sizes, ScalarType type) const;
  void clear(const Operand& operand) const;
  void copy(const Operand& destination, const Operand& source) const;
  Operand dense_copy(const Operand& source) const;
  Operand cast(const Operand& source) const;  // to this call's type

  // What an op gives for a result that it was not asked for.
  Tensor or_nothing(const Operand& result) const { return result ? result : empty({0}, type_); }

  // The value of an int32 tensor of one element. On a GPU this waits for the stream.
  int read(const Operand& scalar) const;

  // All leading axes as rows. Replaces `operand` by a copy if its strides do not allow that.
  Rows rows(Operand& operand) const;

  const char* op() const { return op_; }
  ScalarType type() const { return type_; }
  bool on_gpu() const { return device_ >= 0; }
  const cuda::Card& card() const { return cuda::Card::of_device(device_); }
  cuda::Stream stream() const { return current_stream(device_); }

  // Allocates words for a launch, which last as long as this call.
  std::function<void*(Index words)> workspace() const {
    return [this](Index words) { return (workspace_ = empty({words}, ScalarType::Int)).data; };
  }

  // Runs a CPU kernel over `items` on torch's threads, in equal ranges. `item_cost` is in elements touched.
  template <class Problem>
  static void in_parallel(void (*kernel)(const Problem&, Index, Index), const Problem& problem, Index items,
                          Index item_cost) {
    in_parallel(items, item_cost, [&](Index begin, Index end) { kernel(problem, begin, end); });
  }
  static void in_parallel(Index items, Index item_cost, const std::function<void(Index, Index)>& work);

 private:
  const char* op_;
  const Operand& first_;
  ScalarType type_ = first_.type;
  int device_;
  mutable Operand workspace_;
};

// A function of torch's CUDA library, which a CPU build of torch lacks and so cannot be linked against.
Symbol torch_cuda_symbol(const char* name);

}  // namespace fusedops::ops
