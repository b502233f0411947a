#include "ops/run_steps.h"

#include <map>

#include "ops/blas.h"
#include "ops/settled.h"

namespace fusedops::ops {
namespace {

Tensor view(const Tensor& x, const Shape& sizes, const Shape& strides, int64_t offset) {
  return x.view(sizes, strides, offset);
}

Tensor empty(const Shape& sizes, const Shape& strides, int64_t type, bool on_gpu) {
  int32_t device = kCpu;
  if (on_gpu) TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_device_index(&device));
  return Tensor::empty("empty_strided", sizes, strides, type_numbered(type), device);
}

// Inductor's kernels and views count on the layout that it saw as it compiled.
void expect(const OptionalTensor& x, const Shape& sizes, const Shape& strides, const std::string& source) {
  bool matches = !x || x.sizes == sizes;
  for (int axis = 0; matches && x.data != nullptr && axis < x.rank(); ++axis)
    matches = sizes[axis] == 1 || x.stride(axis) == strides[axis];
  if (matches) return;
  std::ostringstream message;
  message << source << ": a tensor has shape " << x.sizes << " and strides " << x.strides << ", but was compiled as "
          << sizes << " and " << strides;
  throw std::runtime_error(message.str());
}

// Stands before a step's argument that its schema says it writes.
Tensor written(const Tensor& x) {
  note_write(x);
  return x;
}

void multiply_and_add(const OptionalTensor& c, const Tensor& a, const Tensor& b, double beta, double alpha,
                      const Tensor& result) {
  const Operand out("out", written(result));
  library_product({"a plain product", out, /*floating=*/false}, out, {"a", a}, {"b", b}, {"c", c}, alpha, beta);
}

void multiply(const Tensor& a, const Tensor& b, const Tensor& result) { multiply_and_add({}, a, b, 0.0, 1.0, result); }

}  // namespace

Entry step_named(const std::string& name) {
  static const std::map<std::string, Entry> steps = {{"view", entry_of<view>},
                                                     {"empty", entry_of<empty>},
                                                     {"expect", entry_of<expect>},
                                                     {"written", entry_of<written>},
                                                     {"aten::mm", entry_of<multiply>},
                                                     {"aten::bmm", entry_of<multiply>},
                                                     {"aten::addmm", entry_of<multiply_and_add>}};
  const auto found = steps.find(name);
  return found == steps.end() ? nullptr : found->second;
}

}  // namespace fusedops::ops
