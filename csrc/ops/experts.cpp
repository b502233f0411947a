// The experts op, the steps that its backward and an unknown gate take one by one, and a router's choice.
#include "cuda/launch/experts.h"

#include "cpu/kernels.h"
#include "ops/grouped.h"

namespace fusedops::ops {
namespace {

Index experts_in(const Call& call, const Operand& weight) {
  call.require(weight.rank() == 3, weight.name, " has shape ", weight.sizes,
               ", but must be [experts, outputs, inputs]");
  return weight.size(0);
}

Tensor sum_of(const Call& call, const Routing& routing, Operand rows, const Rows& weights) {
  const PairRows source = checked_rows(call, rows, routing, false);
  Operand y = call.empty({routing.tokens, source.width}, rows.type);
  const ExpertSum problem = {routing, source.rows, weights, call.rows(y), source.width};
  if (y.sizes.elements() == 0) return y;
  if (call.on_gpu()) {
    cuda::expert_sum(problem, call.stream());
  } else {
    call.in_parallel(cpu::kernels().expert_sum, problem, routing.tokens, Index(routing.chosen) * source.width);
  }
  return y;
}

// Gives the result, and if it `keeps` that the first product before its gate.
std::tuple<Tensor, Tensor> experts_keeping(Tensor tokens, Tensor chosen, Tensor shares, Tensor gate_up_weight,
                                           Tensor down_weight, OptionalTensor gate_up_bias, OptionalTensor down_bias,
                                           const GateArguments& gate, bool keeps) {
  const Operand x = {"x", tokens}, first = {"gate_up_weight", gate_up_weight}, second = {"down_weight", down_weight};
  Operand indices = {"indices", chosen}, weights = {"weights", shares};
  const Call call("experts", x);
  const Routing routing = checked_routing(call, indices, experts_in(call, first));
  const Rows pair_weights = checked_weights(call, weights, routing);
  experts_in(call, second);
  const Index inner = second.size(2);
  call.require(first.size(1) == 2 * inner || first.size(1) == inner, "gate_up_weight has ", first.size(1),
               " outputs, but must have twice down_weight's ", inner, " inputs, or as many for no gate");

  const Grouped up(call, routing, x, true, first, {"gate_up_bias", gate_up_bias},
                   gate.checked(call, first.size(1) == 2 * inner), keeps);
  call.require_shape(second, {routing.experts, x.size(1), inner});
  const Grouped down(call, routing, up.y, false, second, {"down_bias", down_bias}, GateArguments().checked(call, false),
                     false);
  up.run(&down);
  return {sum_of(call, routing, down.y, pair_weights), up.before};
}

Tensor experts(Tensor x, Tensor indices, Tensor weights, Tensor gate_up_weight, Tensor down_weight,
               OptionalTensor gate_up_bias, OptionalTensor down_bias, const GateArguments& gate) {
  return std::get<0>(
      experts_keeping(x, indices, weights, gate_up_weight, down_weight, gate_up_bias, down_bias, gate, false));
}

std::tuple<Tensor, Tensor> experts_forward(Tensor x, Tensor indices, Tensor weights, Tensor gate_up_weight,
                                           Tensor down_weight, OptionalTensor gate_up_bias, OptionalTensor down_bias,
                                           const GateArguments& gate) {
  return experts_keeping(x, indices, weights, gate_up_weight, down_weight, gate_up_bias, down_bias, gate, true);
}

Tensor experts_linear(Tensor rows, Tensor chosen, Tensor matrices, OptionalTensor bias, bool by_token, bool clears) {
  const Operand x = {"x", rows}, weight = {"weight", matrices};
  Operand indices = {"indices", chosen};
  const Call call("_experts_linear", x);
  const Routing routing = checked_routing(call, indices, experts_in(call, weight));
  const Grouped product(call, routing, x, by_token, weight, {"bias", bias}, GateArguments().checked(call, false),
                        false);
  if (clears) call.clear(product.y);
  product.run();
  return product.y;
}

Tensor experts_sum(Tensor of_pairs, Tensor chosen, OptionalTensor shares, int64_t experts) {
  Operand rows = {"rows", of_pairs}, indices = {"indices", chosen}, weights = {"weights", shares};
  const Call call("_experts_sum", rows);
  const Routing routing = checked_routing(call, indices, experts);
  return sum_of(call, routing, rows, checked_weights(call, weights, routing));
}

Tensor experts_weight_gradient(Tensor first, Tensor second, Tensor chosen, int64_t experts, bool left_by_token,
                               bool right_by_token) {
  Operand left = {"left", first}, indices = {"indices", chosen};
  const Call call("_experts_weight_gradient", left);
  const Grouped product(call, checked_routing(call, indices, experts), left, left_by_token, {"right", second},
                        right_by_token);
  product.run();
  return product.y;
}

std::tuple<Tensor, Tensor, Tensor> experts_gate_backward(Tensor outer, Tensor product, Tensor chosen, Tensor shares,
                                                         int64_t experts, const GateArguments& gate) {
  Operand d_inner = {"d_inner", outer}, before = {"before", product}, indices = {"indices", chosen},
          weights = {"weights", shares};
  const Call call("_experts_gate_backward", d_inner);
  GateGradients problem = {checked_routing(call, indices, experts)};
  const PairRows gradients = checked_rows(call, d_inner, problem.routing, false),
                 kept = checked_rows(call, before, problem.routing, false);
  call.require(kept.width == gradients.width || kept.width == 2 * gradients.width,
               "before must be as wide as d_inner, or twice that");
  Operand d_before = call.empty(before.sizes, before.type), weighted = call.empty(d_inner.sizes, d_inner.type);
  const Rows pair_weights = checked_weights(call, weights, problem.routing);
  const Operand d_weights = call.empty(weights.sizes, ScalarType::Float);
  problem = {problem.routing,
             gradients.rows,
             kept.rows,
             pair_weights,
             call.rows(d_before),
             call.rows(weighted),
             static_cast<float*>(d_weights.data),
             gradients.width,
             gate.checked(call, kept.width == 2 * gradients.width)};
  if (!call.on_gpu()) {
    call.in_parallel(cpu::kernels().gate_backward, problem, problem.routing.pairs(), kept.width);
  } else if (problem.routing.pairs() > 0) {
    cuda::gate_backward(problem, call.stream());
  }
  return {d_before, weighted, d_weights};
}

std::tuple<Tensor, Tensor> experts_choose(Tensor values, int64_t chosen, bool softmax, bool normalise, int64_t dtype) {
  Operand scores = {"scores", values};
  const Call call("_experts_choose", scores);
  call.require(scores.rank() >= 1 && chosen >= 1 && chosen <= scores.size(-1), "scores has shape ", scores.sizes,
               ", from which ", chosen, " cannot be chosen");
  call.require(softmax || !normalise, "normalise needs softmax");
  const int width = call.bounded(scores.size(-1), "the number of scores", kMaxExperts);
  const Shape sizes = scores.sizes.without_last().followed_by({call.bounded(chosen, "chosen", Choice::kMaxChosen)});
  Operand weights = call.empty(sizes, type_numbered(dtype)), indices = call.empty(sizes, ScalarType::Long);
  const Choice problem = {call.rows(scores),
                          call.rows(weights),
                          static_cast<Index*>(indices.data),
                          sizes.without_last().elements(),
                          width,
                          int(chosen),
                          softmax,
                          normalise};
  if (!call.on_gpu()) {
    call.in_parallel(cpu::kernels().choose, problem, problem.rows, width * chosen);
  } else if (problem.rows > 0) {
    cuda::choose(problem, call.stream());
  }
  return {weights, indices};
}

void implement(Library library) {
  library.add<experts>("experts");
  library.add<experts>("_experts");
  library.add<experts_forward>("_experts_forward");
  library.add<experts_linear>("_experts_linear");
  library.add<experts_sum>("_experts_sum");
  library.add<experts_weight_gradient>("_experts_weight_gradient");
  library.add<experts_gate_backward>("_experts_gate_backward");
  library.add<experts_choose>("_experts_choose");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  const std::string gate = "str activation=\"silu\", bool interleaved=False, float limit=0.0, float up_offset=0.0";
  const std::string whole =
      "(Tensor x, Tensor indices, Tensor weights, Tensor gate_up_weight, Tensor down_weight, Tensor? "
      "gate_up_bias=None, "
      "Tensor? down_bias=None, " +
      gate + ") -> ";
  library.def(("experts" + whole + "Tensor").c_str());
  library.def(("_experts" + whole + "Tensor").c_str());
  library.def(("_experts_forward" + whole + "(Tensor, Tensor)").c_str());
  library.def(
      "_experts_linear(Tensor x, Tensor indices, Tensor weight, Tensor? bias, bool by_token, bool clears=True) -> "
      "Tensor");
  library.def("_experts_sum(Tensor rows, Tensor indices, Tensor? weights, int experts) -> Tensor");
  library.def(
      "_experts_weight_gradient(Tensor left, Tensor right, Tensor indices, int experts, bool left_by_token, "
      "bool right_by_token) -> Tensor");
  library.def(("_experts_gate_backward(Tensor d_inner, Tensor before, Tensor indices, Tensor weights, int experts, " +
               gate + ") -> (Tensor, Tensor, Tensor)")
                  .c_str());
  library.def(
      "_experts_choose(Tensor scores, int chosen, bool softmax, bool normalise, int dtype) -> (Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
