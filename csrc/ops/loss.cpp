// The kernel under the cross entropy of fusedops/ops/loss/.
#include "cpu/kernels.h"
#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"
#include "ops/call.h"

namespace fusedops::ops {
namespace {

Tensor run(const Call& call, Operand& logits, Index classes, Operand target, Index ignore_index, Operand weights,
           bool only_log_sums, double scale = 1.0, double softcap = 0.0) {
  call.require(logits.rank() == 2 && classes >= 1 && classes <= logits.size(1), "logits must be [rows, classes]");
  for (const auto& [operand, type] : {std::pair{&target, ScalarType::Long}, {&weights, ScalarType::Float}}) {
    call.require_on_device(*operand);
    call.require_shape(*operand, {logits.size(0)});
    call.require(!*operand || operand->type == type, operand->name, " must be ", type_name(type));
  }
  const Operand losses =
      call.empty(only_log_sums ? Shape{logits.size(0), 2} : Shape{logits.size(0)}, ScalarType::Float);
  const LossProblem problem = {call.rows(logits),
                               static_cast<const Index*>(call.rows(target).data),
                               static_cast<const float*>(call.rows(weights).data),
                               static_cast<float*>(losses.data),
                               logits.size(0),
                               ignore_index,
                               call.bounded(classes, "the number of classes"),
                               only_log_sums,
                               float(scale),
                               float(softcap)};
  if (!call.on_gpu()) {
    call.in_parallel(cpu::kernels().loss, problem, problem.rows, classes);
  } else if (problem.rows > 0) {
    cuda::loss(problem, call.stream());
  }
  return losses;
}

Tensor loss(Tensor padded, int64_t classes, Tensor target, int64_t ignore_index, OptionalTensor weights, double scale,
            double softcap) {
  Operand logits("logits", padded);
  const Call call("_linear_loss", logits);
  call.require(logits.rank() == 2 && padded.is_contiguous() &&
                   cuda::is_aligned(logits.data, logits.dtype, logits.size(1), cuda::kWidestAccess),
               "logits must be dense rows of whole 16 bytes");
  return run(call, logits, classes, {"target", target}, ignore_index, {"weights", weights}, false, scale, softcap);
}

Tensor log_sums(Tensor input, Tensor target, int64_t ignore_index) {
  Operand logits("logits", input);
  const Call call("_linear_log_sums", logits);
  return run(call, logits, logits.rank() == 2 ? logits.size(1) : 0, {"target", target}, ignore_index, {}, true);
}

void implement(Library library) {
  library.add<loss>("_linear_loss");
  library.add<log_sums>("_linear_log_sums");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // Each row's cross entropy. With `weights`, the logits become the gradient of the losses' weighted sum.
  library.def(
      "_linear_loss(Tensor(a!) logits, int classes, Tensor target, int ignore_index, Tensor? weights, "
      "float scale=1.0, float softcap=0.0) -> Tensor");

  // Each row's log-sum-exp as two terms, the largest logit and the rest. An ignored row is not read, and gives zeros.
  library.def("_linear_log_sums(Tensor logits, Tensor target, int ignore_index) -> Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
