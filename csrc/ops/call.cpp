#include "ops/call.h"

#include <cstring>

namespace fusedops::ops {
namespace {

std::string device_name(const Operand& operand) {
  if (operand.tensor->is_cuda()) return "cuda:" + std::to_string(operand.tensor->get_device_index());
  return operand.tensor->is_cpu() ? "cpu" : "another device";
}

int32_t type_code(ScalarType type) { return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type)); }

// The stable interface turns every failure into one error code, but programs catch running out of GPU memory by its
// type. So a failed allocation is tried once more through torch's C++ function, whose exception passes through us. Its
// mangled name pins the signature that these structs mirror; a torch without that name gets the same words untyped.
AtenTensorHandle allocate_or_throw(const Shape& sizes, const Shape& strides, ScalarType type, int device) {
  struct Axes {
    const int64_t* data;
    size_t size;
  };
  struct OptionalDevice {
    int8_t type, index;
    bool present;
  };
  struct TensorBase {
    void* impl;
    ~TensorBase() {}  // so that it is returned as torch's own class is
  };
  const auto allocate = reinterpret_cast<TensorBase (*)(Axes, Axes, ScalarType, OptionalDevice)>(
      dlsym(loaded_library("libtorch_cuda.so"),
            "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_NS1_10ScalarTypeESt8optionalINS1_6DeviceEE"));
  if (allocate == nullptr) throw std::runtime_error("CUDA out of memory. fusedops could not allocate a result");
  const TensorBase tensor = allocate({sizes.data(), sizes.size()}, {strides.data(), strides.size()}, type,
                                     {int8_t(aoti_torch_device_type_cuda()), int8_t(device), true});
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_uninitialized_tensor(&handle));
  std::memcpy(static_cast<void*>(handle), &tensor.impl, sizeof(tensor.impl));
  return handle;
}

}  // namespace

Symbol torch_cuda_symbol(const char* name) { return {loaded_library("libtorch_cuda.so"), name}; }

Call::Call(const char* op, const Operand& first, bool floating)
    : op_(op), first_(first), on_gpu_(first.tensor->is_cuda()), device_(first.tensor->get_device_index()) {
  if (floating) require_floating(first);
  if (on_gpu_) card();  // refuses a GPU that we cannot run on, before anything is allocated
}

void Call::require_on_device(const Operand& operand) const {
  if (!operand || (operand.tensor->is_cuda() == on_gpu_ && operand.tensor->get_device_index() == device_)) return;
  require(false, operand.name, " is on ", device_name(operand), ", but ", first_.name, " is on ", device_name(first_));
}

void Call::require_floating(const Operand& operand) const {
  require_on_device(operand);
  if (!operand || operand.dtype != Dtype::kNone) return;
  require(false, operand.name, " is ", type_name(operand.type), ", but must be float32, float16 or bfloat16");
}

void Call::require_like_first(const Operand& operand) const {
  require_on_device(operand);
  if (!operand || operand.type == first_.type) return;
  require(false, operand.name, " is ", type_name(operand.type), ", but must be ", type_name(first_.type), " like ",
          first_.name);
}

void Call::require_shape(const Operand& operand, const Shape& shape) const {
  require(!operand || operand.sizes == shape, operand.name, " has shape ", operand.sizes, ", but must have ", shape);
}

Operand Call::empty(const Shape& sizes, const Shape& strides, ScalarType type) const {
  AtenTensorHandle handle = nullptr;
  const int32_t kind = on_gpu_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), type_code(type), kind, device_, &handle)) {
    if (!on_gpu_) {
      throw std::runtime_error(std::string(op_) + ": DefaultCPUAllocator: can't allocate memory for " +
                               std::to_string(sizes.elements()) + " elements");
    }
    handle = allocate_or_throw(sizes, strides, type, device_);
  }
  return {"the result", Tensor(handle)};
}

Operand Call::zeros(const Shape& sizes, ScalarType type) const {
  const Operand result = empty(sizes, type);
  clear(result);
  return result;
}

void Call::clear(const Operand& operand) const {
  if (operand) TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(operand.handle()));
}

void Call::copy(const Operand& destination, const Operand& source) const {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(destination.handle(), source.handle(), false));
}

Operand Call::dense_copy(const Operand& source) const {
  Operand result = empty(source.sizes, source.type);
  result.name = source.name;
  copy(result, source);
  return result;
}

int Call::read(const Operand& scalar) const {
  int32_t value = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_item_int32(scalar.handle(), &value));
  return value;
}

Rows Call::rows(Operand& operand) const {
  if (!operand) return {};
  if (!operand.last_axis_is_dense() || !operand.merged_stride(operand.rank() - 1)) operand = dense_copy(operand);
  return {operand.data, operand.merged_stride(operand.rank() - 1).value_or(0), operand.dtype};
}

cuda::Stream Call::stream() const {
  static AOTITorchError (*const current_stream)(int32_t, void**) =
      torch_cuda_symbol("aoti_torch_get_current_cuda_stream");
  void* handle = nullptr;
  TORCH_ERROR_CODE_CHECK(current_stream(device_, &handle));
  return {device_, handle};
}

void Call::in_parallel(Index items, Index item_cost, const std::function<void(Index, Index)>& work) {
  constexpr Index kWorthAThread = 8192;
  using Work = std::function<void(Index, Index)>;
  const auto run = [](int64_t begin, int64_t end, void* context) { (*static_cast<const Work*>(context))(begin, end); };
  const Index grain = ceil_div(kWorthAThread, greater<Index>(item_cost, 1));
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, items, grain, run, const_cast<Work*>(&work)));
}

}  // namespace fusedops::ops
