// The norm ops.
#include "ops/norm.h"

#include <cmath>

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "ops/dropout.h"

namespace fusedops::ops {

void require_eps(const Call& call, double eps) {
  call.require(eps >= 0 && std::isfinite(eps), "eps is ", eps, ", but must be finite and not negative");
}

void define_norm(torch::stable::detail::StableLibrary& library, const std::string& start, const char* results) {
  library.def((start + ", Tensor? gate=None, Tensor? scale=None, Tensor? shift=None) -> " + results).c_str());
}

Sharing share_rows(const Call& call, Operand& operand, const Shape& shape) {
  if (!operand) return {};
  const int last = shape.size() - 1;
  call.require_floating(operand);
  call.require(operand.rank() >= 1 && operand.size(-1) == shape[last] && operand.broadcasts_to(shape), operand.name,
               " has shape ", operand.sizes, ", but must have the last axis of ", shape, " and broadcast to that");
  const Operand whole = operand.broadcast(shape);
  int first = 0, end = last;  // the axes from the first that it varies along to the last
  while (first < end && whole.stride(first) == 0) ++first;
  while (first < end && whole.stride(end - 1) == 0) --end;
  const auto cut = [&](const Shape& all) {
    return Shape(all.begin() + first, all.begin() + end).followed_by({all[last]});
  };
  operand = whole.view(cut(shape), cut(whole.strides));
  if (first < end) call.bounded(shape.without_last().elements(), "the number of rows");
  return {unsigned(Shape(shape.begin() + end, shape.end() - 1).elements()),
          unsigned(operand.sizes.without_last().elements())};
}

Normed run_norm(const Call& call, Operand x, Operand residual, Operand weight, Operand bias,
                const NormOptions& options) {
  call.require(x.rank() >= 1, "x is a scalar, but needs an axis to normalise");
  for (const Operand* operand : {&residual, &weight, &bias}) call.require_floating(*operand);
  call.require_shape(residual, x.sizes);
  call.require_shape(weight, {x.size(-1)});
  call.require_shape(bias, {x.size(-1)});
  require_eps(call, options.eps);
  call.require(residual || options.dropout_p == 0, "dropout needs a residual");
  Operand gate;
  Sharing of_weight = {}, of_bias = {}, of_gate = {};
  if (const Modulation* given = options.modulation; given && (given->gate || given->scale || given->shift)) {
    call.require(!(weight && given->scale) && !(bias && given->shift),
                 "scale and shift take the places of weight and bias");
    call.require(!given->gate || (residual && options.dropout_p == 0), "a gate needs a residual, and no dropout");
    of_gate = share_rows(call, gate = {"gate", given->gate}, x.sizes);
    if (given->scale) of_weight = share_rows(call, weight = {"scale", given->scale}, x.sizes);
    if (given->shift) of_bias = share_rows(call, bias = {"shift", given->shift}, x.sizes);
  }
  Operand seed("seed", options.seed);
  const Dropout dropout = dropout_of(call, options.dropout_p, seed);
  const int width = call.bounded(x.size(-1), "x's last axis");

  const ScalarType total_type = !residual || residual.type == x.type ? x.type : ScalarType::Float;
  const ScalarType type = options.type.value_or(total_type);
  Normed result = {};
  if (options.rounded.values.dtype == Dtype::kNone) result.y = options.overwrites_x ? x : call.empty(x.sizes, type);
  if (options.keep_total) result.total = call.empty(x.sizes, total_type);
  if (options.copy_type) result.y_copy = call.empty(x.sizes, *options.copy_type);
  if (x.sizes.elements() == 0) return result;

  NormProblem problem = {call.rows(x),
                         call.rows(residual),
                         call.rows(weight),
                         call.rows(bias),
                         result.y ? call.rows(result.y) : Rows{nullptr, width, dtype_of(type)},
                         {result.total.data, width, dtype_of(total_type)},
                         x.sizes.elements() / width,
                         width,
                         float(options.eps),
                         options.centered,
                         float(options.weight_offset),
                         dropout,
                         call.rows(result.y_copy),
                         options.rounded,
                         call.rows(gate),
                         of_weight,
                         of_bias,
                         of_gate};
  if (call.on_gpu()) {
    if (options.rotation) problem.rotation = *options.rotation;
    result.is_rotated = options.rotation && cuda::norm_can_rotate(problem);
    if (!result.is_rotated) problem.rotation = {};
    cuda::norm(problem, call.stream());
  } else {
    call.in_parallel(cpu::kernels().norm, problem, problem.rows, width);
  }
  return result;
}

namespace {

using Pair = std::tuple<Tensor, Tensor>;

Normed normalise(const char* op, const Tensor& input, const OptionalTensor& residual, const OptionalTensor& weight,
                 const OptionalTensor& bias, const NormOptions& options) {
  const Operand x("x", input);
  return run_norm({op, x}, x, {"residual", residual}, {"weight", weight}, {"bias", bias}, options);
}

Tensor layer_norm(Tensor x, OptionalTensor weight, OptionalTensor bias, double eps) {
  return normalise("layer_norm", x, {}, weight, bias, {eps, true}).y;
}

Tensor rms_norm(Tensor x, OptionalTensor weight, OptionalTensor bias, double eps) {
  return normalise("rms_norm", x, {}, weight, bias, {eps, false}).y;
}

Pair add_layer_norm(Tensor x, Tensor residual, OptionalTensor weight, OptionalTensor bias, double eps,
                    double dropout_p) {
  return normalise("add_layer_norm", x, residual, weight, bias, {eps, true, true, {}, dropout_p}).both();
}

Pair add_rms_norm(Tensor x, Tensor residual, OptionalTensor weight, OptionalTensor bias, double eps, double dropout_p) {
  return normalise("add_rms_norm", x, residual, weight, bias, {eps, false, true, {}, dropout_p}).both();
}

Tensor general_norm(Tensor x, OptionalTensor residual, OptionalTensor weight, OptionalTensor bias, double eps,
                    bool centered, int64_t type, double weight_offset, double dropout_p, OptionalTensor seed,
                    const Modulation& modulation) {
  NormOptions options = {eps, centered, false, type_numbered(type), dropout_p, weight_offset, seed};
  options.modulation = &modulation;
  return normalise("_norm", x, residual, weight, bias, options).y;
}

Pair general_add_norm(Tensor x, Tensor residual, OptionalTensor weight, OptionalTensor bias, double eps, bool centered,
                      int64_t type, double weight_offset, double dropout_p, OptionalTensor seed,
                      const Modulation& modulation) {
  NormOptions options = {eps, centered, true, type_numbered(type), dropout_p, weight_offset, seed};
  options.modulation = &modulation;
  return normalise("_add_norm", x, residual, weight, bias, options).both();
}

std::tuple<Tensor, Tensor, Tensor> copying_norm(Tensor x, Tensor residual, OptionalTensor weight, OptionalTensor bias,
                                                double eps, bool centered, int64_t type, double weight_offset,
                                                double dropout_p, OptionalTensor seed, int64_t copy_type,
                                                const Modulation& modulation) {
  NormOptions options = {eps,       centered,      true, type_numbered(type),
                         dropout_p, weight_offset, seed, type_numbered(copy_type)};
  options.modulation = &modulation;
  const Normed result = normalise("_add_norm_and_copy", x, residual, weight, bias, options);
  return std::tuple_cat(result.both(), std::tuple(result.y_copy));
}

void implement(Library library) {
  library.add<layer_norm>("layer_norm");
  library.add<rms_norm>("rms_norm");
  library.add<add_layer_norm>("add_layer_norm");
  library.add<add_rms_norm>("add_rms_norm");
  library.add<general_norm>("_norm");
  library.add<copying_norm>("_add_norm_and_copy");
  library.add<general_add_norm>("_add_norm");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def("layer_norm(Tensor x, Tensor? weight, Tensor? bias=None, float eps=1e-5) -> Tensor");
  library.def("rms_norm(Tensor x, Tensor? weight, Tensor? bias=None, float eps=1e-6) -> Tensor");
  library.def(
      "add_layer_norm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias=None, float eps=1e-5, "
      "float dropout_p=0.0) -> (Tensor, Tensor)");
  library.def(
      "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias=None, float eps=1e-6, "
      "float dropout_p=0.0) -> (Tensor, Tensor)");

  // For the rewrite: either kind of norm, y in any type, a constant added to the gain, and the total written only by
  // _add_norm.
  define_norm(library,
              "_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centered, int dtype, "
              "float weight_offset=0.0, float dropout_p=0.0, Tensor? seed=None",
              "Tensor");
  define_norm(library,
              "_add_norm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, float eps, bool centered, int dtype, "
              "float weight_offset=0.0, float dropout_p=0.0, Tensor? seed=None",
              "(Tensor, Tensor)");

  // For training under autocast, where the residual stream reads y in fp32 and a linear reads it in 16 bits.
  define_norm(library,
              "_add_norm_and_copy(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, float eps, bool centered, "
              "int dtype, float weight_offset, float dropout_p, Tensor? seed, int copy_dtype",
              "(Tensor, Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
