// The linear ops and matmul.
#include <utility>

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "ops/blas.h"

namespace fusedops::ops {
namespace {

// Taking a std::string through the stable interface leaks it, so the handle is read and freed here.
std::string take_string(StringHandle handle) {
  const char* characters = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
  const std::string text = characters;
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return text;
}

Activation activation_named(const Call& call, const std::string& name) {
  const char* const names[] = {"none", "relu", "gelu", "gelu_tanh", "silu"};
  int index = 0;
  while (index < int(std::size(names)) && name != names[index]) ++index;
  call.require(index < int(std::size(names)), "activation is '", name,
               "', but must be none, relu, gelu, gelu_tanh or silu");
  return Activation(index);
}

bool has_work(const EpilogueProblem& problem) {
  return problem.activation != Activation::kNone || problem.bias.dtype != Dtype::kNone ||
         problem.up.dtype != Dtype::kNone || problem.residual.dtype != Dtype::kNone;
}

void run_epilogue(const Call& call, const EpilogueProblem& problem) {
  if (!has_work(problem)) return;
  if (call.on_gpu()) {
    cuda::epilogue(problem, call.stream());
  } else {
    call.in_parallel(cpu::kernels().epilogue, problem, problem.rows, problem.columns);
  }
}

Operand transposed(const Operand& matrix) {
  return matrix.view({matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)});
}

Operand as_matrix(const Call& call, Operand x) {
  if (x.rank() == 2) return x;
  const Index stride = call.rows(x).stride;
  return x.view({x.sizes.without_last().elements(), x.size(-1)}, {stride, 1});
}

// y = activation(x weight^T + bias) * (x up_weight^T + up_bias) + residual
struct Layer {
  Operand x, weight, bias, up_weight, up_bias, residual;
};

bool try_fused_kernel(const Call& call, Layer& layer, const EpilogueProblem& after) {
  const int dense_axis = layer.weight.stride(1) == 1 ? 1 : 0;
  const auto is_dense = [&](const Operand& weight) { return !weight || weight.stride(dense_axis) == 1; };
  if (!call.on_gpu() || layer.up_bias || !is_dense(layer.weight) || !is_dense(layer.up_weight)) return false;
  if (layer.x.rank() == 2 && !layer.x.last_axis_is_dense()) return false;  // the library reads it without a copy
  const auto rows = [&](const Operand& weight) {
    return weight ? Rows{weight.data, weight.stride(1 - dense_axis), weight.dtype} : Rows{};
  };
  const LinearProblem problem = {call.rows(layer.x), rows(layer.weight),    rows(layer.up_weight),
                                 dense_axis == 0,    int(layer.x.size(-1)), after};
  const cuda::Stream stream = call.stream();
  if (!cuda::takes_linear(problem, stream.card())) return false;
  cuda::linear(problem, stream);
  return true;
}

// out = x @ weight^T + bias, for matrices.
void product(const Call& call, Operand out, Operand x, Operand weight, const Operand& bias) {
  const Index rows = x.size(0), depth = x.size(1);
  const bool is_short = rows >= cpu::kMinShortRows && rows <= cpu::kMaxShortRows && depth > 0;
  if (call.on_gpu() || x.dtype != Dtype::kFloat32 || bias || !is_short || !weight.last_axis_is_dense()) {
    return library_product(call, out, x, transposed(weight), bias);
  }
  const EpilogueProblem result = {call.rows(out), {}, {}, {}, rows, int(out.size(1)), Activation::kNone};
  const LinearProblem problem = {call.rows(x), call.rows(weight), {}, false, int(depth), result};
  call.in_parallel(cpu::kernels().short_product, problem, result.columns, depth);
}

// The operands are checked, and `layer.x` is the call's first.
Tensor run_layer(const Call& call, Layer& layer, Activation activation) {
  const int columns = call.bounded(layer.weight.size(0), "the number of outputs");
  call.bounded(layer.x.size(-1), "the number of inputs");
  Operand y = call.empty(layer.x.sizes.without_last().followed_by({columns}), layer.x.type);
  if (y.sizes.elements() == 0) return *y.tensor;
  const Index rows = y.sizes.elements() / columns;
  EpilogueProblem after = {call.rows(y), call.rows(layer.bias), {}, call.rows(layer.residual), rows, columns,
                           activation};
  if (try_fused_kernel(call, layer, after)) return *y.tensor;

  const Operand x_matrix = as_matrix(call, layer.x);
  Operand up;
  if (layer.up_weight) {
    up = call.empty({rows, columns}, layer.x.type);
    product(call, up, x_matrix, layer.up_weight, layer.up_bias);
    after.up = call.rows(up);
  }
  // The library adds the bias before it rounds. In fp32 that gains nothing, and a pass that runs anyway adds it free.
  const Rows bias = std::exchange(after.bias, Rows{});
  const bool bias_after = y.dtype == Dtype::kFloat32 && has_work(after);
  product(call, as_matrix(call, y), x_matrix, layer.weight, bias_after ? Operand() : layer.bias);
  if (bias_after) after.bias = bias;
  run_epilogue(call, after);
  return *y.tensor;
}

Tensor check_and_run(const char* op, Layer layer, const std::string& activation) {
  const Operand &x = layer.x, &weight = layer.weight;
  const Call call(op, x);
  for (const Operand* operand : {&layer.weight, &layer.bias, &layer.up_weight, &layer.up_bias, &layer.residual}) {
    call.require_like_first(*operand);
  }
  call.require(x.rank() >= 1, "x is a scalar, but needs an axis of inputs");
  call.require(weight.rank() == 2 && weight.size(1) == x.size(-1), weight.name, " has shape ", weight.sizes,
               ", but must be [outputs, ", x.size(-1), "] to match x's last axis");
  call.require_shape(layer.bias, {weight.size(0)});
  call.require_shape(layer.up_weight, weight.sizes);
  call.require_shape(layer.up_bias, {weight.size(0)});
  call.require_shape(layer.residual, x.sizes.without_last().followed_by({weight.size(0)}));
  return run_layer(call, layer, activation_named(call, activation));
}

Tensor linear(Tensor x, Tensor weight, OptionalTensor bias, StringHandle activation, OptionalTensor residual) {
  const std::string name = take_string(activation);
  return check_and_run("linear", {{"x", x}, {"weight", weight}, {"bias", bias}, {}, {}, {"residual", residual}}, name);
}

Tensor gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, StringHandle activation) {
  const std::string name = take_string(activation);
  return check_and_run("gated_linear", {{"x", x}, {"gate_weight", gate_weight}, {}, {"up_weight", up_weight}, {}, {}},
                       name);
}

Tensor general_linear(Tensor x, Tensor weight, OptionalTensor bias, StringHandle activation, OptionalTensor up_weight,
                      OptionalTensor up_bias) {
  const std::string name = take_string(activation);
  return check_and_run(
      "_linear", {{"x", x}, {"weight", weight}, {"bias", bias}, {"up_weight", up_weight}, {"up_bias", up_bias}, {}},
      name);
}

Shape broadcast_batch(const Call& call, const Operand& a, const Operand& b) {
  Shape batch(greater(a.rank(), b.rank()) - 2, 1);
  for (const Operand* operand : {&a, &b}) {
    for (int back = 1; back <= operand->rank() - 2; ++back) {
      int64_t& size = batch[batch.size() - back];
      const Index own = operand->size(-2 - back);
      call.require(size == 1 || own == 1 || size == own, "the batch axes of a ", a.sizes, " and b ", b.sizes,
                   " do not broadcast");
      if (own != 1) size = own;
    }
  }
  return batch;
}

Operand as_batch(const Call& call, const Operand& matrices, const Shape& batch) {
  Operand all = matrices.broadcast(batch.followed_by({matrices.size(-2), matrices.size(-1)}));
  if (!all.merged_stride(batch.size())) all = call.dense_copy(all);
  return all.view({batch.elements(), all.size(-2), all.size(-1)},
                  {all.merged_stride(batch.size()).value_or(0), all.stride(-2), all.stride(-1)});
}

Tensor matmul(Tensor left, Tensor right, OptionalTensor shift, OptionalTensor addend, double alpha, double beta,
              StringHandle activation_name) {
  const std::string name = take_string(activation_name);
  Layer layer = {{"a", left}, {}, {"bias", shift}, {}, {}, {}};
  const Operand &a = layer.x, b("b", right), c("c", addend);
  const Call call("matmul", a);
  const Activation activation = activation_named(call, name);
  for (const Operand* operand : {&b, &c, &std::as_const(layer.bias)}) call.require_like_first(*operand);
  call.require(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-2), "a has shape ", a.sizes, " and b ", b.sizes,
               ", but they must be [..., m, k] and [..., k, n]");
  const Shape batch = broadcast_batch(call, a, b), shape = batch.followed_by({a.size(-2), b.size(-1)});
  call.require_shape(layer.bias, {b.size(-1)});
  call.require(!c || c.broadcasts_to(shape), "c has shape ", c.sizes, ", which does not broadcast to the result's ",
               shape);

  const bool adds_c = c && beta != 0.0;
  if (b.rank() == 2 && !adds_c && alpha == 1.0) {
    layer.weight = transposed(b);
    return run_layer(call, layer, activation);
  }

  const int columns = call.bounded(b.size(-1), "b's last axis");
  Operand y = call.empty(shape, a.type);
  if (shape.elements() == 0) return *y.tensor;
  if (adds_c) call.copy(y, c);
  const auto operand = [&](const Operand& x) { return b.rank() == 2 ? as_matrix(call, x) : as_batch(call, x, batch); };
  const Operand out = operand(y);
  library_product(call, out, operand(a), operand(b), adds_c ? out : Operand(), alpha, beta);
  run_epilogue(call, {call.rows(y), call.rows(layer.bias), {}, {}, shape.elements() / columns, columns, activation});
  return *y.tensor;
}

void implement(Library& library) {
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("gated_linear", TORCH_BOX(&gated_linear));
  library.impl("matmul", TORCH_BOX(&matmul));
  library.impl("_linear", TORCH_BOX(&general_linear));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, str activation='none', Tensor? residual=None) -> Tensor");
  library.def("gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, str activation='silu') -> Tensor");
  library.def(
      "matmul(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, float alpha=1.0, float beta=0.0, "
      "str activation='none') -> Tensor");

  // For the rewrite: plain or gated, with a bias on either product.
  library.def(
      "_linear(Tensor x, Tensor weight, Tensor? bias, str activation, Tensor? up_weight=None, Tensor? up_bias=None) "
      "-> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { implement(library); }

}  // namespace fusedops::ops
