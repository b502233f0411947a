#include "ops/call.h"

#include "ops/run_state.h"

namespace fusedops::ops {
namespace {

std::string device_name(const Operand& operand) {
  if (operand.device() >= 0) return "cuda:" + std::to_string(operand.device());
  return operand.device() == kCpu ? "cpu" : "another device";
}

}  // namespace

Symbol torch_cuda_symbol(const char* name) { return {loaded_library("libtorch_cuda.so"), name}; }

cuda::Stream current_stream(int device) {
  static AOTITorchError (*const ask)(int32_t, void**) = torch_cuda_symbol("aoti_torch_get_current_cuda_stream");
  void* handle = nullptr;
  TORCH_ERROR_CODE_CHECK(ask(device, &handle));
  RunState* run = RunState::current();
  return {device, handle, run ? &run->launches : nullptr};
}

Call::Call(const char* op, const Operand& first, bool floating) : op_(op), first_(first), device_(first.device()) {
  require(device_ != kOtherDevice, first.name, " is neither on the CPU nor on a CUDA device");
  if (floating) require_floating(first);
  if (on_gpu()) card();  // refuses a GPU that we cannot run on, before anything is allocated
}

void Call::require_on_device(const Operand& operand) const {
  if (!operand || operand.device() == device_) return;
  require(false, operand.name, " is on ", device_name(operand), ", but ", first_.name, " is on ", device_name(first_));
}

void Call::require_floating(const Operand& operand) const {
  require_on_device(operand);
  if (!operand || operand.dtype != Dtype::kNone) return;
  require(false, operand.name, " is ", type_name(operand.type), ", but must be float32, float16 or bfloat16");
}

void Call::require_like_first(const Operand& operand) const {
  require_on_device(operand);
  if (!operand || operand.type == type_) return;
  require(false, operand.name, " is ", type_name(operand.type), ", but must be ", type_name(type_), " like ",
          first_.name);
}

void Call::require_shape(const Operand& operand, const Shape& shape) const {
  require(!operand || operand.sizes == shape, operand.name, " has shape ", operand.sizes, ", but must have ", shape);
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

Operand Call::cast(const Operand& source) const {
  if (source.type == type_) return source;
  const Operand result = empty(source.sizes, type_);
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
  const std::optional<Index> stride = operand.merged_stride(operand.rank() - 1);
  if (stride && operand.last_axis_is_dense()) return {operand.data, *stride, stored_dtype(operand.type)};
  operand = dense_copy(operand);
  return {operand.data, operand.merged_stride(operand.rank() - 1).value_or(0), stored_dtype(operand.type)};
}

void Call::in_parallel(Index items, Index item_cost, const std::function<void(Index, Index)>& work) {
  constexpr Index kWorthAThread = 8192;
  using Work = std::function<void(Index, Index)>;
  const auto run = [](int64_t begin, int64_t end, void* context) { (*static_cast<const Work*>(context))(begin, end); };
  const Index grain = ceil_div(kWorthAThread, greater<Index>(item_cost, 1));
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, items, grain, run, const_cast<Work*>(&work)));
}

}  // namespace fusedops::ops
