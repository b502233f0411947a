#include "ops/tensor.h"

#include <stdexcept>
#include <string>

#include "ops/errors.h"
#include "ops/recorder.h"
#include "ops/run_state.h"

namespace fusedops::ops {
namespace {

struct KnownType {
  ScalarType type;
  const char* name;
  int32_t code;  // in the stable interface
  int bytes = int(aoti_torch_dtype_element_size(code));
};

// All that an op reads or makes, and those that are passed by mistake. The commonest come first.
const KnownType kTypes[] = {{ScalarType::Float, "float32", aoti_torch_dtype_float32()},
                            {ScalarType::BFloat16, "bfloat16", aoti_torch_dtype_bfloat16()},
                            {ScalarType::Half, "float16", aoti_torch_dtype_float16()},
                            {ScalarType::Int, "int32", aoti_torch_dtype_int32()},
                            {ScalarType::Long, "int64", aoti_torch_dtype_int64()},
                            {ScalarType::Byte, "uint8", aoti_torch_dtype_uint8()},
                            {ScalarType::Bool, "bool", aoti_torch_dtype_bool()},
                            {ScalarType::Double, "float64", aoti_torch_dtype_float64()},
                            {ScalarType::Char, "int8", aoti_torch_dtype_int8()},
                            {ScalarType::Short, "int16", aoti_torch_dtype_int16()},
                            {ScalarType::ComplexFloat, "complex64", aoti_torch_dtype_complex64()},
                            {ScalarType::ComplexDouble, "complex128", aoti_torch_dtype_complex128()},
                            {ScalarType::Float8_e4m3fn, "float8_e4m3fn", aoti_torch_dtype_float8_e4m3fn()},
                            {ScalarType::Float8_e5m2, "float8_e5m2", aoti_torch_dtype_float8_e5m2()}};

template <class Field>
const KnownType* known(Field KnownType::* field, Field value) {
  const auto found =
      std::find_if(kTypes, std::end(kTypes), [&](const KnownType& each) { return each.*field == value; });
  return found == std::end(kTypes) ? nullptr : found;
}

template <class Value>
Value ask(AOTITorchError (*getter)(AtenTensorHandle, Value*), AtenTensorHandle tensor) {
  Value value = {};
  TORCH_ERROR_CODE_CHECK(getter(tensor, &value));
  return value;
}

Memory* memory_of(Handle tensor) {
  const int32_t code = ask(aoti_torch_get_dtype, tensor);
  const KnownType* type = known(&KnownType::code, code);
  const int element_bytes = type ? type->bytes : int(aoti_torch_dtype_element_size(code));
  char* data = static_cast<char*>(ask(aoti_torch_get_data_ptr, tensor));
  const Index skipped = ask(aoti_torch_get_storage_offset, tensor) * element_bytes;
  const Index bytes = ask(aoti_torch_get_storage_size, tensor);
  const int device = device_of(tensor);
  return new Memory{
      std::move(tensor), data, skipped, bytes, element_bytes, type ? type->type : ScalarType::Undefined, device};
}

Handle allocate(const char* op, const Shape& sizes, const Shape& strides, const KnownType& type, int device) {
  const int32_t kind = device == kCpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  if (!aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), type.code, kind, greater(device, -1),
                                &handle))
    return Handle(handle);
  if (on_failed_allocation != nullptr) {
    const std::string name = device == kCpu ? "cpu" : "cuda:" + std::to_string(device);
    on_failed_allocation({op, {sizes.begin(), sizes.end()}, type.bytes, name});
  }
  throw std::runtime_error(std::string(op) + ": out of memory");
}

}  // namespace

void (*on_failed_allocation)(const FailedAllocation&) = nullptr;

int device_of(AtenTensorHandle tensor) {
  static const int32_t cpu = aoti_torch_device_type_cpu(), cuda = aoti_torch_device_type_cuda();
  const int32_t kind = ask(aoti_torch_get_device_type, tensor);
  return kind == cpu ? kCpu : kind == cuda ? ask(aoti_torch_get_device_index, tensor) : kOtherDevice;
}

void append_layout(AtenTensorHandle tensor, std::vector<int64_t>& words) {
  const Index axes = ask(aoti_torch_get_dim, tensor);
  words.insert(words.end(),
               {reinterpret_cast<int64_t>(ask(aoti_torch_get_data_ptr, tensor)), ask(aoti_torch_get_dtype, tensor),
                ask(aoti_torch_get_storage_offset, tensor), ask(aoti_torch_get_storage_size, tensor), axes});
  for (const int64_t* each : {ask(aoti_torch_get_sizes, tensor), ask(aoti_torch_get_strides, tensor)})
    words.insert(words.end(), each, each + axes);
}

Dtype dtype_of(ScalarType type) {
  if (type == ScalarType::Float) return Dtype::kFloat32;
  if (type == ScalarType::Half) return Dtype::kFloat16;
  return type == ScalarType::BFloat16 ? Dtype::kBFloat16 : Dtype::kNone;
}

Dtype stored_dtype(ScalarType type) {
  return type == ScalarType::Char ? Dtype::kInt8 : type == ScalarType::Float8_e4m3fn ? Dtype::kFloat8 : dtype_of(type);
}

const char* type_name(ScalarType type) {
  const KnownType* found = known(&KnownType::type, type);
  return found ? found->name : "of another type";
}

ScalarType type_numbered(int64_t number) {
  const ScalarType types[] = {ScalarType::Float, ScalarType::Half, ScalarType::BFloat16};
  if (number >= 0 && number < int64_t(std::size(types))) return types[number];
  throw std::invalid_argument("fusedops: a result's type must be 0 (float32), 1 (float16) or 2 (bfloat16)");
}

Tensor::Tensor(SharedMemory memory, const Shape& sizes, const Shape& strides, Index offset, bool is_view)
    : sizes(sizes),
      strides(strides),
      type(memory->type),
      dtype(dtype_of(type)),
      data(sizes.elements() == 0 || !memory->data ? nullptr : memory->data + offset * memory->element_bytes),
      memory_(std::move(memory)),
      offset_(offset),
      is_view_(is_view) {}

Tensor::Tensor(Handle handle) : memory_(memory_of(std::move(handle))), is_view_(false) {
  const Index axes = ask(aoti_torch_get_dim, memory_->tensor);
  const int64_t *own_sizes = ask(aoti_torch_get_sizes, memory_->tensor),
                *own_strides = ask(aoti_torch_get_strides, memory_->tensor);
  sizes = Shape(own_sizes, own_sizes + axes);
  strides = Shape(own_strides, own_strides + axes);
  type = memory_->type;
  dtype = dtype_of(type);
  data = memory_->data;
}

Tensor Tensor::empty(const char* op, const Shape& sizes, const Shape& strides, ScalarType type, int device) {
  const KnownType* element = known(&KnownType::type, type);
  if (element == nullptr) throw std::invalid_argument(std::string(op) + ": a tensor is of a type that it cannot copy");
  RunState* run = RunState::current();
  Pool* pool = run ? &run->pool : nullptr;
  if (Memory* idle = pool ? pool->take(span_of(sizes, strides) * element->bytes, type, device) : nullptr)
    return {SharedMemory(idle), sizes, strides, 0, /*is_view=*/true};
  Memory* memory = memory_of(allocate(op, sizes, strides, *element, device));
  memory->pool = pool;
  Tensor result(SharedMemory(memory), sizes, strides, 0, /*is_view=*/false);
  if (run && run->recorder) run->recorder->note_allocation(result);
  return result;
}

Handle Tensor::handle() const {
  if (RunState* run = RunState::current(); run && run->recorder) run->recorder->give_up();
  if (!is_view_) return memory_->tensor.share();
  AtenTensorHandle result = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(memory_->tensor, sizes.size(), sizes.data(), strides.data(), offset_, &result));
  return Handle(result);
}

bool Tensor::is_contiguous() const {
  Index step = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (sizes[axis] != 1 && strides[axis] != step) return sizes.elements() == 0;
    step *= sizes[axis];
  }
  return true;
}

Index Tensor::span_of(const Shape& sizes, const Shape& strides) {
  Index span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) return 0;
    span += (sizes[axis] - 1) * strides[axis];
  }
  return span;
}

// torch gives no address for a tensor without elements, though its storage may have some.
Tensor Tensor::view(const Shape& new_sizes, const Shape& new_strides, Index offset) const {
  Tensor result(memory_, new_sizes, new_strides, offset_ + offset, /*is_view=*/true);
  if (memory_->data == nullptr && memory_->bytes > 0) return Tensor(result.handle());
  return result;
}

void Tensor::require_memory(const char* name) const {
  const Index needed = memory_->skipped + (offset_ + span()) * memory_->element_bytes;
  if (needed <= memory_->bytes || span() == 0) return;
  throw std::invalid_argument(std::string("fusedops: ") + name + " needs " + std::to_string(needed) +
                              " bytes, but its storage holds " + std::to_string(memory_->bytes) +
                              ": it was freed or resized");
}

}  // namespace fusedops::ops
