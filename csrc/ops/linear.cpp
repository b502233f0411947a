// The linear ops.
#include "ops/adapters.h"

namespace fusedops::ops {
namespace {

using Three = std::tuple<Tensor, Tensor, Tensor>;

std::vector<Tensor> check_and_run(const char* op, Operand x, std::vector<Layer> layers, const std::string& activation,
                                  const Prologue& norm = {}, const Quantised& quantised = {},
                                  const Adapters& adapters = {}) {
  const Call call = quantised.call(op, x);
  check_layers(call, x, layers, activation, quantised);
  Prologue prologue = checked_prologue(call, x, norm, quantised);
  add_adapters(call, x, layers, prologue, adapters);
  return run_layers(call, x, std::move(layers), prologue);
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
                      double eps, double gain_offset, const Quantised& quantised, const Adapters& adapters) {
  const Layer layer = {
      {"weight", weight}, {"bias", bias}, {"up_weight", up_weight}, {"up_bias", up_bias}, {"residual", residual}};
  return check_and_run("_linear", {"x", x}, {layer}, activation, {{"gain", gain}, eps, gain_offset}, quantised,
                       adapters)[0];
}

Three sibling_linear(Tensor input, Tensor weight0, OptionalTensor bias0, Tensor weight1, OptionalTensor bias1,
                     OptionalTensor weight2, OptionalTensor bias2, OptionalTensor gain, double eps, double gain_offset,
                     const Quantised& quantised, const Adapters& adapters) {
  const Operand x("x", input);
  std::vector<Layer> layers = siblings(weight0, bias0, weight1, bias1, weight2, bias2);
  const std::vector<Tensor> y = check_and_run("_sibling_linear", x, std::move(layers), "none",
                                              {{"gain", gain}, eps, gain_offset}, quantised, adapters);
  return {y[0], y[1], weight2 ? y[2] : quantised.call("_sibling_linear", x).or_nothing({})};
}

Three linear_forward(Tensor input, Tensor weight, OptionalTensor bias, const std::string& activation,
                     OptionalTensor up_weight, OptionalTensor up_bias, OptionalTensor residual,
                     const Adapters& adapters) {
  Operand x("x", input);
  const Call call(up_weight ? "gated_linear" : "linear", x);
  std::vector<Layer> layers = {
      {{"weight", weight}, {"bias", bias}, {"up_weight", up_weight}, {"up_bias", up_bias}, {"residual", residual}}};
  check_layers(call, x, layers, activation);
  Prologue none;
  add_adapters(call, x, layers, none, adapters);
  Layer& layer = layers[0];
  layer.before = call.empty(x.sizes.without_last().followed_by({layer.weight.size(0)}), x.type);
  if (up_weight) layer.up = call.empty(layer.before.sizes, x.type);
  return {run_layers(call, x, layers)[0], layer.before, call.or_nothing(layer.up)};
}

Tensor linear_backward(Tensor dy0, Tensor weight0, Tensor dy1, Tensor weight1, OptionalTensor dy2,
                       OptionalTensor weight2, OptionalTensor dy3, OptionalTensor weight3) {
  const Operand dy("dy0", dy0);
  const Call call("_linear_backward", dy);
  return run_layers(call, dy,
                    {summing_layer(call, {{dy, {"weight0", weight0}},
                                          {{"dy1", dy1}, {"weight1", weight1}},
                                          {{"dy2", dy2}, {"weight2", weight2}},
                                          {{"dy3", dy3}, {"weight3", weight3}}})})[0];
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
  define_product(
      library,
      "_linear(Tensor x, Tensor weight, Tensor? bias, str activation, Tensor? up_weight=None, Tensor? up_bias=None, "
      "Tensor? residual=None, Tensor? gain=None, float eps=0.0, float gain_offset=0.0",
      "Tensor");

  // Two or three plain linears of one x. Without a third, its result is empty.
  define_product(
      library,
      "_sibling_linear(Tensor x, Tensor weight0, Tensor? bias0, Tensor weight1, Tensor? bias1, Tensor? weight2=None, "
      "Tensor? bias2=None, Tensor? gain=None, float eps=0.0, float gain_offset=0.0",
      "(Tensor, Tensor, Tensor)");

  // For training: y, and the two products with their biases. Without an up_weight the last is empty.
  const std::string forward =
      "_linear_forward(Tensor x, Tensor weight, Tensor? bias, str activation, Tensor? up_weight, Tensor? up_bias, "
      "Tensor? residual";
  library.def((forward + Adapters::schema() + ") -> (Tensor, Tensor, Tensor)").c_str());

  // The gradient of an x that several linears read: the sum of each dy @ weight.
  library.def(
      "_linear_backward(Tensor dy0, Tensor weight0, Tensor dy1, Tensor weight1, Tensor? dy2=None, "
      "Tensor? weight2=None, Tensor? dy3=None, Tensor? weight3=None) -> Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
