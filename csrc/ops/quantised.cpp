#include "ops/quantised.h"

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"

namespace fusedops::ops {

Operand checked_scale(const Call& call, const Operand& matrix, const Operand& scale) {
  call.require_on_device(matrix);
  call.require(matrix.rank() >= 1 && is_byte(stored_dtype(matrix.type)), scale.name,
               " needs a matrix of int8 or float8_e4m3fn");
  call.require_floating(scale);
  call.require(scale.dtype == Dtype::kFloat32 || scale.type == call.type(), scale.name, " is ", type_name(scale.type),
               ", but must be float32 or ", type_name(call.type()));
  const Shape column = matrix.sizes.without_last().followed_by({1});
  call.require(scale.broadcasts_to(column), scale.name, " has shape ", scale.sizes, ", but must broadcast to ", column);
  return scale.broadcast(column);
}

Operand widened(const Call& call, Operand matrix, Operand scale) {
  Operand y = call.empty(matrix.sizes, call.type());
  if (y.sizes.elements() == 0) return y;
  const WideningProblem problem = {call.rows(matrix), call.rows(scale), call.rows(y), scale.sizes.elements(),
                                   int(y.size(-1))};
  if (call.on_gpu()) {
    cuda::widen(problem, call.stream());
  } else {
    call.in_parallel(cpu::kernels().widen_bytes, problem, problem.rows, problem.width);
  }
  return y;
}

void byte_product(const Call& call, Operand out, const Operand& x, Operand weight, Operand scale, Operand bias) {
  constexpr Index kLine = sizeof(cpu::ScratchLine) / sizeof(float);
  Operand wide = call.zeros({x.size(0), ceil_div(x.size(1), kLine) * kLine}, ScalarType::Float);
  call.copy(wide.view(x.sizes, wide.strides), x);
  const cpu::ByteProduct problem = {call.rows(wide), call.rows(weight), call.rows(scale), call.rows(bias),
                                    call.rows(out),  int(x.size(0)),    int(x.size(1))};
  call.in_parallel(cpu::kernels().byte_product, problem, out.size(1), x.sizes.elements());
}

}  // namespace fusedops::ops
