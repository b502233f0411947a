#include "ops/operand.h"

#include <stdexcept>

namespace fusedops::ops {

Dtype dtype_of(ScalarType type) {
  if (type == ScalarType::Float) return Dtype::kFloat32;
  if (type == ScalarType::Half) return Dtype::kFloat16;
  return type == ScalarType::BFloat16 ? Dtype::kBFloat16 : Dtype::kNone;
}

const char* type_name(ScalarType type) {
  const std::pair<ScalarType, const char*> names[] = {
      {ScalarType::Float, "float32"},  {ScalarType::Half, "float16"}, {ScalarType::BFloat16, "bfloat16"},
      {ScalarType::Double, "float64"}, {ScalarType::Int, "int32"},    {ScalarType::Long, "int64"},
      {ScalarType::Byte, "uint8"},     {ScalarType::Char, "int8"},    {ScalarType::Bool, "bool"}};
  for (const auto& [known, name] : names) {
    if (known == type) return name;
  }
  return torch::headeronly::toString(type);
}

ScalarType type_numbered(int64_t number) {
  const ScalarType types[] = {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16};
  if (number >= 0 && number < int64_t(std::size(types))) return types[number];
  throw std::invalid_argument("fusedops: a result's type must be 0 (float32), 1 (float16) or 2 (bfloat16)");
}

Operand::Operand(const char* name, const Tensor& value)
    : name(name), tensor(value), type(value.scalar_type()), dtype(dtype_of(type)), data(value.data_ptr()) {
  const auto own_sizes = value.sizes(), own_strides = value.strides();
  sizes = Shape(own_sizes.begin(), own_sizes.end());
  strides = Shape(own_strides.begin(), own_strides.end());

  // FSDP and offloading leave a weight with its shape and no memory.
  int64_t held = 0, offset = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(handle(), &held));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(handle(), &offset));
  const Index needed = span() == 0 ? 0 : (offset + span()) * Index(value.element_size());
  if (held < needed) {
    throw std::invalid_argument(std::string("fusedops: ") + name + " needs " + std::to_string(needed) +
                                " bytes, but its storage holds " + std::to_string(held) + ": it was freed or resized");
  }
}

Index Operand::span() const {
  Index span = 1;
  for (int axis = 0; axis < rank(); ++axis) {
    if (sizes[axis] == 0) return 0;
    span += (sizes[axis] - 1) * strides[axis];
  }
  return span;
}

bool Operand::broadcasts_to(const Shape& shape) const {
  if (sizes.size() > shape.size()) return false;
  for (int back = 1; back <= rank(); ++back) {
    if (size(-back) != 1 && size(-back) != shape[shape.size() - back]) return false;
  }
  return true;
}

Operand Operand::broadcast(const Shape& shape) const {
  Shape spread(shape.size(), 0);
  for (int back = 1; back <= rank(); ++back) spread[shape.size() - back] = size(-back) == 1 ? 0 : stride(-back);
  return view(shape, spread);
}

Operand Operand::view(const Shape& new_sizes, const Shape& new_strides, Index offset) const {
  AtenTensorHandle result = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(handle(), new_sizes.size(), new_sizes.data(),
                                                        new_strides.data(), offset, &result));
  return {name, Tensor(result)};
}

std::optional<Index> Operand::merged_stride(int axes) const {
  Index step = Shape(sizes.begin() + axes, sizes.end()).elements(), count = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    if (count == 1) step = strides[axis];
    if (strides[axis] != step * count) return std::nullopt;
    count *= sizes[axis];
  }
  return step;
}

Strided Operand::strided() const {
  Strided result = {data, {}, dtype};
  for (int back = 1; back <= rank(); ++back) result.strides[4 - back] = size(-back) == 1 ? 0 : stride(-back);
  return result;
}

}  // namespace fusedops::ops
