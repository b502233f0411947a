// The linear ops.
#include "ops/blas.h"
#include "ops/layer.h"

namespace fusedops::ops {
namespace {

using Three = std::tuple<Tensor, Tensor, Tensor>;

std::vector<Tensor> check_and_run(const char* op, const Operand& x, std::vector<Layer> layers,
                                  const std::string& activation, const Prologue& norm = {},
                                  const Quantised& quantised = {}) {
  const Call call = quantised.call(op, x);
  check_layers(call, x, layers, activation, quantised);
  return run_layers(call, x, std::move(layers), checked_prologue(call, x, norm, quantised));
}

Tensor linear(Tensor x, Tensor weight, OptionalTensor bias, const std::string& activation, OptionalTensor residual) {
  return check_and_run("linear", {"x", x}, {{{"weight", weight}, {"bias", bias}, {}, {}, {"residual", residual}}},
                       activation)[0];
}

Tensor gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, const std::string& activation) {
  return check_and_run("gated_linear", {"x", x}, {{{"gate_weight", gate_weight}, {}, {"up_weight", up_weight}, {}, {}}},
                       activation)[0];
}

Tensor general_linear(Tensor x, Tensor weight, OptionalTensor bias, const std::string& activation,
                      OptionalTensor up_weight, OptionalTensor up_bias, OptionalTensor residual, OptionalTensor gain,
                      double eps, double gain_offset, const Quantised& quantised) {
  const Layer layer = {
      {"weight", weight}, {"bias", bias}, {"up_weight", up_weight}, {"up_bias", up_bias}, {"residual", residual}};
  return check_and_run("_linear", {"x", x}, {layer}, activation, {{"gain", gain}, eps, gain_offset}, quantised)[0];
}

Three sibling_linear(Tensor input, Tensor weight0, OptionalTensor bias0, Tensor weight1, OptionalTensor bias1,
                     OptionalTensor weight2, OptionalTensor bias2, OptionalTensor gain, double eps, double gain_offset,
                     const Quantised& quantised) {
  const Operand x("x", input);
  std::vector<Layer> layers = siblings(weight0, bias0, weight1, bias1, weight2, bias2);
  const std::vector<Tensor> y =
      check_and_run("_sibling_linear", x, std::move(layers), "none", {{"gain", gain}, eps, gain_offset}, quantised);
  return {y[0], y[1], weight2 ? y[2] : quantised.call("_sibling_linear", x).or_nothing({})};
}

Three linear_forward(Tensor input, Tensor weight, OptionalTensor bias, const std::string& activation,
                     OptionalTensor up_weight, OptionalTensor up_bias, OptionalTensor residual) {
  const Operand x("x", input);
  const Call call(up_weight ? "gated_linear" : "linear", x);
  std::vector<Layer> layers = {
      {{"weight", weight}, {"bias", bias}, {"up_weight", up_weight}, {"up_bias", up_bias}, {"residual", residual}}};
  check_layers(call, x, layers, activation);
  Layer& layer = layers[0];
  layer.before = call.empty(x.sizes.without_last().followed_by({layer.weight.size(0)}), x.type);
  if (up_weight) layer.up = call.empty(layer.before.sizes, x.type);
  return {run_layers(call, x, layers)[0], layer.before, call.or_nothing(layer.up)};
}

Tensor linear_backward(Tensor dy0, Tensor weight0, Tensor dy1, Tensor weight1, OptionalTensor dy2,
                       OptionalTensor weight2) {
  const Operand terms[kMaxSiblings][2] = {
      {{"dy0", dy0}, {"weight0", weight0}}, {{"dy1", dy1}, {"weight1", weight1}}, {{"dy2", dy2}, {"weight2", weight2}}};
  const Call call("_linear_backward", terms[0][0]);
  call.require(dy0.rank() == 2 && weight0.rank() == 2 && bool(dy2) == bool(weight2), "it takes pairs of matrices");
  const Operand dx = call.empty({dy0.size(0), weight0.size(1)}, dy0.type);
  for (const auto& [dy, weight] : terms) {
    if (!dy) continue;
    call.require_like_first(dy);
    call.require_like_first(weight);
    call.require(weight.rank() == 2 && weight.size(1) == dx.size(1), weight.name, " has shape ", weight.sizes);
    call.require_shape(dy, {dx.size(0), weight.size(0)});
    library_product(call, dx, dy, weight, &dy == terms[0] ? Operand() : dx);
  }
  return dx;
}

void implement(Library library) {
  library.add<linear>("linear");
  library.add<gated_linear>("gated_linear");
  library.add<general_linear>("_linear");
  library.add<sibling_linear>("_sibling_linear");
  library.add<linear_forward>("_linear_forward");
  library.add<linear_backward>("_linear_backward");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, str activation='none', Tensor? residual=None) -> Tensor");
  library.def("gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, str activation='silu') -> Tensor");

  // For the rewrite: plain or gated, with a bias on either product. With a gain, x is RMS-normalised first.
  Quantised::define(
      library,
      "_linear(Tensor x, Tensor weight, Tensor? bias, str activation, Tensor? up_weight=None, Tensor? up_bias=None, "
      "Tensor? residual=None, Tensor? gain=None, float eps=0.0, float gain_offset=0.0",
      "Tensor");

  // Two or three plain linears of one x. Without a third, its result is empty.
  Quantised::define(
      library,
      "_sibling_linear(Tensor x, Tensor weight0, Tensor? bias0, Tensor weight1, Tensor? bias1, Tensor? weight2=None, "
      "Tensor? bias2=None, Tensor? gain=None, float eps=0.0, float gain_offset=0.0",
      "(Tensor, Tensor, Tensor)");

  // For training: y, and the two products with their biases. Without an up_weight the last is empty.
  library.def(
      "_linear_forward(Tensor x, Tensor weight, Tensor? bias, str activation, Tensor? up_weight, Tensor? up_bias, "
      "Tensor? residual) -> (Tensor, Tensor, Tensor)");

  // The gradient of an x that several linears read: each dy @ weight is added as it is made.
  library.def(
      "_linear_backward(Tensor dy0, Tensor weight0, Tensor dy1, Tensor weight1, Tensor? dy2=None, "
      "Tensor? weight2=None) -> Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
