// The backward of the norms and the linears, which go row by row and sum over the rows.
#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "ops/blas.h"
#include "ops/dropout.h"
#include "ops/layer.h"
#include "ops/norm.h"

namespace fusedops::ops {
namespace {

using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using TypeNumber = std::optional<int64_t>;

Operand empty_if(const Call& call, const Shape& sizes, TypeNumber type) {
  return type ? call.empty(sizes, type_numbered(*type)) : Operand();
}

// The CPU's workers depend on the rows alone, so that the sums do not change with the number of threads.
template <class Problem>
void run(const Call& call, Problem problem, const Operand (&sums)[2], void (*on_cpu)(const Problem&, Index, Index),
         void (*on_gpu)(Problem, const cuda::Stream&, const cuda::Workspace&)) {
  if (problem.rows == 0 || problem.sums.columns == 0) return call.clear(sums[0]), call.clear(sums[1]);
  if (call.on_gpu()) return on_gpu(problem, call.stream(), call.workspace());
  constexpr Index kWorkerRows = 16, kMostWorkers = 512;
  problem.sums.workers = lesser(ceil_div(problem.rows, kWorkerRows), kMostWorkers);
  const Operand partials = call.zeros({problem.sums.wants_any() ? problem.sums.partial_count() : 0}, ScalarType::Float);
  problem.sums.partials = static_cast<float*>(partials.data);
  call.in_parallel(on_cpu, problem, problem.sums.workers, kWorkerRows * problem.sums.columns);
  call.in_parallel(cpu::kernels().column_sums, problem.sums, problem.sums.columns, problem.sums.workers);
}

Four norm_backward(Tensor outer, OptionalTensor outer_total, OptionalTensor outer_copy, Tensor input,
                   OptionalTensor gain, OptionalTensor drawn, double eps, bool centered, double weight_offset,
                   double dropout_p, int64_t x_type, TypeNumber residual_type, TypeNumber weight_type,
                   TypeNumber bias_type, OptionalTensor gating, OptionalTensor scale) {
  Operand total("total", input), dy("dy", outer), d_total("d_total", outer_total), weight("weight", gain);
  Operand dy_copy("dy_copy", outer_copy), seed("seed", drawn);
  const Call call("_norm_backward", total);
  call.require(total.rank() >= 1 && (dropout_p == 0 || seed), "total needs an axis, and dropout a seed");
  for (const Operand* operand : {&dy, &d_total, &dy_copy, &weight}) {
    call.require_floating(*operand);
    call.require_shape(*operand, operand == &weight ? Shape{total.size(-1)} : total.sizes);
  }
  require_eps(call, eps);
  call.require(!(weight && scale), "scale takes the place of weight");
  Operand gate("gate", gating);
  const Sharing of_weight = scale ? share_rows(call, weight = {"scale", scale}, total.sizes) : Sharing{};
  const Sharing of_gate = share_rows(call, gate, total.sizes);
  const int width = call.bounded(total.size(-1), "total's last axis");
  Operand dx = empty_if(call, total.sizes, x_type), d_residual = empty_if(call, total.sizes, residual_type);
  Operand sums[2] = {empty_if(call, {width}, weight_type), empty_if(call, {width}, bias_type)};
  run<NormGradients>(call,
                     {call.rows(total),
                      call.rows(weight),
                      call.rows(dy),
                      call.rows(d_total),
                      call.rows(dx),
                      call.rows(d_residual),
                      {{call.rows(sums[0]), call.rows(sums[1])}, width},
                      total.sizes.without_last().elements(),
                      float(eps),
                      centered,
                      float(weight_offset),
                      dropout_of(call, dropout_p, seed),
                      call.rows(dy_copy),
                      call.rows(gate),
                      of_weight,
                      of_gate},
                     sums, cpu::kernels().norm_backward, cuda::norm_backward);
  return {dx, call.or_nothing(d_residual), call.or_nothing(sums[0]), call.or_nothing(sums[1])};
}

Four activation_backward(Tensor outer, Tensor input, OptionalTensor gated, const std::string& activation, bool for_bias,
                         bool for_up_bias, OptionalTensor weight, OptionalTensor dy1, OptionalTensor weight1) {
  Operand before("before", input), dy("dy", outer), up("up", gated);
  const Call call("_linear_activation_backward", before);
  call.require(before.rank() >= 1 && (up || !for_up_bias), "before needs an axis, and up's bias an up");
  call.require(weight || (!dy1 && !weight1), "a second product needs a first");
  call.require_like_first(up);
  call.require_shape(up, before.sizes);
  const int columns = call.bounded(before.size(-1), "the number of outputs");
  const auto result = [&](bool wanted, const Shape& sizes) {
    return wanted ? call.empty(sizes, before.type) : Operand();
  };
  Operand d_before = result(true, before.sizes), d_up = result(bool(up), before.sizes);
  if (weight) {
    std::vector<Layer> layers = {summing_layer(call, {{dy, {"weight", weight}}, {{"dy1", dy1}, {"weight1", weight1}}})};
    call.require_shape(dy, {before.sizes.without_last().elements(), dy.size(1)});
    call.require_shape({"weight", weight}, {dy.size(1), columns});
    const auto complete = [&](LinearGroup& group) {
      group.backward = {call.rows(before), call.rows(up), call.rows(d_up), activation_named(call, activation)};
    };
    Prologue none;
    if (!for_bias && !for_up_bias && try_own_kernel(call, dy, layers, {d_before}, none, complete))
      return {d_before, call.or_nothing(d_up), call.or_nothing({}), call.or_nothing({})};
    dy = Operand("dy", run_layers(call, dy, layers)[0]).view(before.sizes, before.sizes.dense_strides());
  }
  call.require_like_first(dy);
  call.require_shape(dy, before.sizes);
  Operand sums[2] = {result(for_bias, {columns}), result(for_up_bias, {columns})};
  run<ActivationGradients>(call,
                           {call.rows(dy),
                            call.rows(before),
                            call.rows(up),
                            call.rows(d_before),
                            call.rows(d_up),
                            {{call.rows(sums[0]), call.rows(sums[1])}, columns},
                            dy.sizes.without_last().elements(),
                            activation_named(call, activation)},
                           sums, cpu::kernels().activation_backward, cuda::activation_backward);
  return {d_before, call.or_nothing(d_up), call.or_nothing(sums[0]), call.or_nothing(sums[1])};
}

std::tuple<Tensor, Tensor, Tensor> linear_gradients(Tensor outer, Tensor input, OptionalTensor parameter,
                                                    bool for_bias) {
  Operand dy("dy", outer), x("x", input), weight("weight", parameter);
  const Call call("_linear_gradients", dy);
  call.require(dy.rank() >= 1 && x.rank() >= 1, "dy and x each need an axis");
  call.require_like_first(x);
  call.require_like_first(weight);
  call.require_shape(x, dy.sizes.without_last().followed_by({x.size(-1)}));
  call.require_shape(weight, {dy.size(-1), x.size(-1)});
  const int columns = call.bounded(dy.size(-1), "the number of outputs");
  const Rows rows = call.rows(dy);

  const Tensor dx = weight ? run_layers(call, dy, {{transposed(weight)}})[0] : call.or_nothing({});
  const Operand d_weight = call.empty({columns, x.size(-1)}, dy.type);
  library_product(call, d_weight, transposed(as_matrix(call, dy)), as_matrix(call, x));
  Operand sums[2] = {for_bias ? call.empty({columns}, dy.type) : Operand()};
  if (for_bias) {
    const ActivationGradients only_sums = {
        rows, rows, {}, {}, {}, {{call.rows(sums[0])}, columns}, dy.sizes.without_last().elements(), Activation::kNone};
    run(call, only_sums, sums, cpu::kernels().activation_backward, cuda::activation_backward);
  }
  return {dx, d_weight, call.or_nothing(sums[0])};
}

void implement(Library library) {
  library.add<linear_gradients>("_linear_gradients");
  library.add<norm_backward>("_norm_backward");
  library.add<activation_backward>("_linear_activation_backward");
}

}  // namespace

// A result that is not asked for is empty.
STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // Gives the gradients of x, the residual, the weight and the bias. Each is asked for by giving its type's number.
  library.def(
      "_norm_backward(Tensor dy, Tensor? d_total, Tensor? dy_copy, Tensor total, Tensor? weight, Tensor? seed, "
      "float eps, bool centered, float weight_offset, float dropout_p, int x_dtype, int? residual_dtype, "
      "int? weight_dtype, int? bias_dtype, Tensor? gate=None, Tensor? scale=None) -> (Tensor, Tensor, Tensor, Tensor)");

  // For y = activation(before) * up, gives the gradients of both, and then their sums over the rows. With a weight,
  // y's gradient is the matrix dy @ weight + dy1 @ weight1.
  library.def(
      "_linear_activation_backward(Tensor dy, Tensor before, Tensor? up, str activation, bool for_bias, "
      "bool for_up_bias, Tensor? weight=None, Tensor? dy1=None, Tensor? weight1=None) -> (Tensor, Tensor, Tensor, "
      "Tensor)");

  // For y = x weight^T + bias, gives the gradients of x, the weight and the bias. The first needs the weight.
  library.def("_linear_gradients(Tensor dy, Tensor x, Tensor? weight, bool for_bias) -> (Tensor, Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
