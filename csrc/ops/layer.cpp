#include "ops/layer.h"

#include <utility>

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "ops/blas.h"
#include "ops/norm.h"
#include "ops/pair_layers.h"
#include "ops/precision.h"
#include "ops/settled.h"
#include "ops/short_layers.h"

namespace fusedops::ops {
namespace {

// There is none unless a GPU's own kernels could read the weights as they lie.
std::optional<LinearGroup> group_of(const Call& call, Operand& x, Operand& x_scale, std::vector<Layer>& layers,
                                    const std::vector<Tensor>& results) {
  if (!call.on_gpu() || (x.rank() == 2 && !x.last_axis_is_dense())) return {};  // the library needs no copy of that
  const int dense_axis = layers[0].weight.stride(1) == 1 ? 1 : 0;
  const auto is_dense = [&](const Operand& weight) { return !weight || weight.stride(dense_axis) == 1; };
  const auto rows = [&](const Operand& weight) {
    return weight ? Rows{weight.data, weight.stride(1 - dense_axis), stored_dtype(weight.type)} : Rows{};
  };
  LinearGroup group = {};
  group.has_settled_weights = true;
  group.allows_tf32 = x.dtype == Dtype::kFloat32 && allows_tf32();
  for (Layer& layer : layers) {
    const EpilogueProblem after = epilogue_of(call, layer, {"y", results[group.count]});
    if (layer.up_bias || !is_dense(layer.weight) || !is_dense(layer.up_weight) || after.rows * after.columns == 0)
      return {};
    group.has_settled_weights &= is_settled(layer.weight) && is_settled(layer.up_weight);
    for (LayerTerm& term : layer.terms) {
      const int axis = term.x.dtype == x.dtype ? dense_axis : 1;  // as `Term` has it
      if (term.x.size(1) == 0 || !term.x.last_axis_is_dense() ||
          (term.weight.stride(axis) != 1 && term.weight.size(axis) > 1))
        return {};
      group.terms[group.term_count++] = {call.rows(term.x),
                                         {term.weight.data, term.weight.stride(1 - axis), term.weight.dtype},
                                         call.bounded(term.x.size(1), "the number of inputs"),
                                         group.count + term.is_up};
    }
    group.parts[group.count++] = {call.rows(x),           rows(layer.weight),        rows(layer.up_weight),
                                  dense_axis == 0,        int(x.size(-1)),           after,
                                  call.rows(layer.scale), call.rows(layer.up_scale), call.rows(x_scale)};
  }
  return group;
}

bool suits_long_product(const Call& call, const Operand& x, const Operand& weight) {
  return !call.on_gpu() && x.dtype == Dtype::kFloat32 && x.size(0) > cpu::kMaxShortRows && x.size(1) > 0 &&
         weight.size(0) >= cpu::kMinLongColumns && (weight.stride(0) == 1 || weight.stride(1) == 1) &&
         cpu::takes_long_products();
}

void long_product(const Call& call, Operand out, Operand x, const Operand& weight, Operand bias) {
  const cpu::LongProduct problem = {call.rows(x),
                                    call.rows(out),
                                    static_cast<const float*>(weight.data),
                                    static_cast<const float*>(call.rows(bias).data),
                                    {weight.stride(0), weight.stride(1)},
                                    x.size(0),
                                    int(out.size(1)),
                                    int(x.size(1))};
  call.in_parallel(cpu::kernels().long_product, problem, problem.items(), problem.depth);
}

// out = x @ weight^T + bias, for matrices.
void product(const Call& call, Operand out, Operand x, Operand weight, const Operand& bias, const Operand& scale) {
  if (scale) return byte_product(call, out, x, weight, scale, bias);
  if (suits_long_product(call, x, weight)) return long_product(call, out, x, weight, bias);
  library_product(call, out, x, transposed(weight), bias);
}

// For few rows, a CPU's library may add each input's share straight to `out`. That is less accurate than a sum of
// whole products, so each term is then formed alone.
void add_terms(const Call& call, const Operand& out, const Layer& layer, bool is_up) {
  const bool forms_alone = !call.on_gpu() && out.dtype == Dtype::kFloat32 && out.size(0) <= cpu::kMaxShortRows;
  for (const LayerTerm& term : layer.terms) {
    if (term.is_up != is_up) continue;
    const Operand x = call.cast(term.x), weight = transposed(call.cast(term.weight));
    if (forms_alone) {
      Layer sum = {};
      sum.residual = call.empty(out.sizes, out.type);
      library_product(call, sum.residual, x, weight);
      run_epilogue(call, epilogue_of(call, sum, out));
    } else {
      library_product(call, out, x, weight, out);
    }
  }
}

void run_in_steps(const Call& call, const Operand& x, Layer& layer, const Operand& y) {
  if (y.sizes.elements() == 0) return;
  EpilogueProblem after = epilogue_of(call, layer, y);
  const Operand x_matrix = as_matrix(call, x);
  Operand up;
  if (layer.up_weight) {
    up = layer.up ? as_matrix(call, layer.up) : call.empty({after.rows, after.columns}, x.type);
    product(call, up, x_matrix, layer.up_weight, layer.up_bias, layer.up_scale);
    add_terms(call, up, layer, true);
    after.up = call.rows(up);
  }
  // The library adds the bias before it rounds. In fp32 that gains nothing, and a pass that runs anyway adds it free.
  const Rows bias = std::exchange(after.bias, Rows{});
  const bool bias_after = y.dtype == Dtype::kFloat32 && !after.keeps() && after.has_work();
  const Operand out = as_matrix(call, after.keeps() ? layer.before : y);
  product(call, out, x_matrix, layer.weight, bias_after ? Operand() : layer.bias, layer.scale);
  add_terms(call, out, layer, false);
  if (bias_after) after.bias = bias;
  run_epilogue(call, after);
}

}  // namespace

bool widen(const Call& call, Operand& matrix, Operand& scale) {
  if (!scale) return false;
  matrix = widened(call, matrix, std::exchange(scale, {}));
  return true;
}

bool normalise(const Call& call, Operand& x, Prologue& prologue) {
  const Operand gain = std::exchange(prologue.gain, {});
  if (gain) x = run_norm(call, x, {}, gain, {}, {prologue.eps, false, false, {}, 0.0, prologue.gain_offset}).y;
  return bool(gain);
}

EpilogueProblem epilogue_of(const Call& call, Layer& layer, Operand y) {
  return {call.rows(y),
          call.rows(layer.bias),
          call.rows(layer.up),
          call.rows(layer.residual),
          y.sizes.without_last().elements(),
          int(y.size(-1)),
          layer.activation,
          call.rows(layer.before)};
}

std::vector<Layer> siblings(const Tensor& weight0, const OptionalTensor& bias0, const OptionalTensor& weight1,
                            const OptionalTensor& bias1, const OptionalTensor& weight2, const OptionalTensor& bias2) {
  std::vector<Layer> layers;
  layers.reserve(kMaxSiblings);
  layers.push_back({{"weight0", weight0}, {"bias0", bias0}});
  if (weight1) layers.push_back({{"weight1", weight1}, {"bias1", bias1}});
  if (weight2) layers.push_back({{"weight2", weight2}, {"bias2", bias2}});
  return layers;
}

Layer summing_layer(const Call& call, std::initializer_list<std::pair<Operand, Operand>> products) {
  const auto& [first_dy, first_weight] = *products.begin();
  Layer layer;
  for (const auto& [dy, weight] : products) {
    if (!dy && !weight) continue;
    call.require(dy.rank() == 2 && weight.rank() == 2, "it takes pairs of matrices");
    call.require_like_first(dy);
    call.require_like_first(weight);
    call.require_shape(weight, {weight.size(0), first_weight.size(1)});
    call.require_shape(dy, {first_dy.size(0), weight.size(0)});
    if (layer.weight) layer.terms.push_back({dy, transposed(weight)});
    if (!layer.weight) layer.weight = transposed(weight);
  }
  return layer;
}

void check_layers(const Call& call, const Operand& x, std::vector<Layer>& layers, const std::string& activation,
                  const Quantised& quantised) {
  call.require(x.rank() >= 1, "x is a scalar, but needs an axis of inputs");
  int weights = 0;
  const auto take_scale = [&](const Operand& weight) -> Operand {
    const char* const names[kMaxSiblings] = {"scale0", "scale1", "scale2"};
    const Operand scale(names[weights], quantised.scales[weights]);
    ++weights;
    if (scale) return checked_scale(call, weight, scale);
    call.require_like_first(weight);
    return {};
  };
  for (Layer& layer : layers) {
    const Operand& weight = layer.weight;
    layer.scale = take_scale(weight);
    if (layer.up_weight) layer.up_scale = take_scale(layer.up_weight);
    for (const Operand* operand : {&layer.bias, &layer.up_bias, &layer.residual}) call.require_like_first(*operand);
    call.require(weight.rank() == 2 && weight.size(1) == x.size(-1), weight.name, " has shape ", weight.sizes,
                 ", but must be [outputs, ", x.size(-1), "] to match x's last axis");
    call.require_shape(layer.bias, {weight.size(0)});
    call.require_shape(layer.up_weight, weight.sizes);
    call.require_shape(layer.up_bias, {weight.size(0)});
    call.require_shape(layer.residual, x.sizes.without_last().followed_by({weight.size(0)}));
    layer.activation = activation_named(call, activation);
  }
  for (; weights < kMaxSiblings; ++weights)
    call.require(!quantised.scales[weights], "scale", weights, " has no weight");
}

Prologue checked_prologue(const Call& call, const Operand& x, Prologue norm, const Quantised& quantised) {
  call.require_floating(norm.gain);
  call.require_shape(norm.gain, {x.size(-1)});
  require_eps(call, norm.eps);
  if (!quantised.x_scale) return norm;
  call.require(!norm.gain, "an x in 8 bits cannot be normalised");
  norm.scale = checked_scale(call, x, {"x_scale", quantised.x_scale});
  norm.fast_sums = quantised.fast_sums;
  return norm;
}

std::vector<Tensor> empty_results(const Call& call, const Operand& x, const std::vector<Layer>& layers) {
  call.bounded(x.size(-1), "the number of inputs");
  std::vector<Tensor> results;
  for (const Layer& layer : layers) {
    const int columns = call.bounded(layer.weight.size(0), "the number of outputs");
    results.push_back(call.empty(x.sizes.without_last().followed_by({columns}), call.type()));
  }
  return results;
}

bool try_own_kernel(const Call& call, Operand& x, std::vector<Layer>& layers, const std::vector<Tensor>& results,
                    Prologue& prologue, const std::function<void(LinearGroup&)>& complete) {
  // The kernels for a few rows wait only for the weights, and take x in 16 bits.
  if (prologue.scale && prologue.scale.sizes.elements() <= HopperFewRowsParams::kMaxRows)
    widen(call, x, prologue.scale);
  const auto attempt = [&] {
    std::optional<LinearGroup> group = group_of(call, x, prologue.scale, layers, results);
    if (!group) return false;
    group->gain = call.rows(prologue.gain);
    group->eps = float(prologue.eps);
    group->gain_offset = float(prologue.gain_offset);
    group->allows_fast_sums = prologue.fast_sums;
    if (complete) complete(*group);
    return cuda::try_linear(*group, call.stream());
  };
  return attempt() || (normalise(call, x, prologue) && attempt());
}

void fill_results(const Call& call, Operand x, std::vector<Layer>& layers, const std::vector<Tensor>& results,
                  Prologue prologue) {
  if (try_own_kernel(call, x, layers, results, prologue)) return;
  bool has_widened = widen(call, x, prologue.scale);
  if (call.on_gpu() || x.sizes.without_last().elements() > cpu::kMaxByteRows) {
    for (Layer& layer : layers) {
      has_widened |= widen(call, layer.weight, layer.scale);
      has_widened |= widen(call, layer.up_weight, layer.up_scale);
    }
  }
  if (has_widened && try_own_kernel(call, x, layers, results, prologue)) return;
  if (try_short_layers(call, x, layers, results) || try_pair_layers(call, x, layers, results)) return;
  for (size_t i = 0; i < layers.size(); ++i) run_in_steps(call, x, layers[i], {"y", results[i]});
}

std::vector<Tensor> run_layers(const Call& call, const Operand& x, std::vector<Layer> layers,
                               const Prologue& prologue) {
  std::vector<Tensor> results = empty_results(call, x, layers);
  fill_results(call, x, layers, results, prologue);
  return results;
}

void run_epilogue(const Call& call, const EpilogueProblem& problem) {
  if (!problem.has_work()) return;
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

Activation activation_named(const Call& call, const std::string& name) {
  const char* const names[] = {"none", "relu", "gelu", "gelu_tanh", "silu", "gelu_sigmoid", "relu2"};
  int index = 0;
  while (index < int(std::size(names)) && name != names[index]) ++index;
  call.require(index < int(std::size(names)), "activation is '", name,
               "', but must be none, relu, relu2, gelu, gelu_tanh, gelu_sigmoid or silu");
  return Activation(index);
}

}  // namespace fusedops::ops
