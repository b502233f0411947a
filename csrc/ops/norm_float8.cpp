// A norm whose result goes to FP8 products, and so is rounded to FP8 row by row.
#include "cpu/kernels.h"
#include "ops/norm.h"

namespace fusedops::ops {
namespace {

std::tuple<Tensor, Tensor, Tensor> norm_float8(Tensor input, OptionalTensor residual, OptionalTensor weight,
                                               OptionalTensor bias, double eps, bool centered, int64_t type,
                                               double weight_offset, bool rounds_scale, bool lifts_zero,
                                               const Modulation& modulation) {
  const Operand x("x", input);
  const Call call("_norm_float8", x);
  call.require(x.rank() >= 1 && x.size(-1) > 0 && x.size(-1) % kFloat8Step == 0, "x has shape ", x.sizes,
               ", but its last axis must be a positive multiple of ", kFloat8Step);
  call.require(!call.on_gpu() || call.card().has_wgmma(), "on a GPU it needs Hopper");
  Operand values = call.empty(x.sizes, ScalarType::Float8_e4m3fn);
  const Operand scales = call.empty(x.sizes.without_last().followed_by({1}), ScalarType::Float);
  const Float8Rows rounded = {call.rows(values), static_cast<float*>(scales.data), {rounds_scale, lifts_zero}};

  NormOptions options = {eps, centered, bool(residual), type_numbered(type), 0.0, weight_offset};
  options.modulation = &modulation;
  if (call.on_gpu()) options.rounded = rounded;
  Normed normed = run_norm(call, x, {"residual", residual}, {"weight", weight}, {"bias", bias}, options);
  if (!call.on_gpu()) {
    const cpu::RoundingProblem problem = {call.rows(normed.y), rounded, int(x.size(-1))};
    call.in_parallel(cpu::kernels().round_rows, problem, scales.sizes.elements(), problem.width);
  }
  return {values, scales, call.or_nothing(normed.total)};
}

void implement(Library library) { library.add<norm_float8>("_norm_float8"); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // Gives `_norm`'s result in FP8, the scale of each of its rows, and the total, which without a residual is empty.
  // common/quantised.h explains the last two arguments.
  define_norm(
      library,
      "_norm_float8(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centered, int dtype, "
      "float weight_offset, bool rounds_scale, bool lifts_zero",
      "(Tensor, Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
