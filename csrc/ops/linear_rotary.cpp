// The projections of q, k and v, with the rotary embedding of q and k as their epilogue.
#include "ops/adapters.h"
#include "ops/rotary.h"

namespace fusedops::ops {
namespace {

// [samples, heads, tokens, dim], from a result's column `first` on.
Tensor heads_of(const Tensor& y, Index first, Index heads, Index dim) {
  return y.view({y.size(0), heads, y.size(1), dim}, {y.stride(0), dim, y.stride(1), 1}, first);
}

Tensor over_heads(const Tensor& table) {
  return table.view({table.size(0), 1, table.size(1), table.size(2)},
                    {table.stride(0), 0, table.stride(1), table.stride(2)});
}

// One wide product becomes the siblings that it holds side by side.
void split_columns(LinearGroup& group, int q_columns, int k_columns) {
  const LinearProblem whole = group.parts[0];
  const Term term = group.terms[0];
  const int edges[] = {0, q_columns, q_columns + k_columns, whole.epilogue.columns};
  group.count = edges[2] < edges[3] ? 3 : 2;
  for (int i = 0; i < group.count; ++i) {
    LinearProblem& part = group.parts[i] = whole;
    skip(part.weight, whole.weight_transposed ? edges[i] : edges[i] * whole.weight.stride);
    skip(part.scale, edges[i] * whole.scale.stride);
    skip(part.epilogue.y, edges[i]);
    skip(part.epilogue.bias, edges[i]);
    part.epilogue.columns = edges[i + 1] - edges[i];
    Term& own = group.terms[i] = term;
    const bool is_transposed = whole.weight_transposed && term.x.dtype == whole.x.dtype;
    skip(own.weight, is_transposed ? edges[i] : edges[i] * term.weight.stride);
    own.target = i;
  }
  group.term_count *= group.count;
}

// Fills the results, and turns q and k in them or on their way to the caches.
void project_and_rotate(const Call& call, Operand x, std::vector<Layer>& layers, const std::vector<Tensor>& results,
                        const Rotation& r, Prologue prologue, const Adapters& adapters) {
  add_adapters(call, x, layers, prologue, adapters);
  const auto suits = [&](const Operand& operand) {
    return !operand || (operand.type == call.type() && operand.last_axis_is_dense());
  };
  const Caches& caches = r.caches;
  const auto complete = [&](LinearGroup& group) {
    const int dim = int(r.q.size(3));
    if (layers.size() == 1) split_columns(group, int(r.q.size(1)) * dim, int(r.k.size(1)) * dim);
    const Strided table = r.cos.strided();
    group.rotation = {dim,
                      int(x.size(1)),
                      r.cos.data,
                      r.sin.data,
                      table.strides[0],
                      table.strides[2],
                      {r.norm.q_gain.data, r.norm.k_gain.data},
                      float(r.norm.eps),
                      float(r.norm.gain_offset),
                      r.interleaved};
    if (!caches.slots) return;
    group.caches = {{caches.keys.strided(), caches.values.strided()},
                    static_cast<const Index*>(caches.slots.data),
                    caches.keys.size(2)};
  };
  const bool alike = suits(r.cos) && r.sin.strides == r.cos.strides && suits(r.norm.q_gain) && suits(r.norm.k_gain) &&
                     suits(caches.keys) && suits(caches.values);
  if (alike && try_own_kernel(call, x, layers, results, prologue, complete)) return;
  fill_results(call, x, layers, results, prologue);
  run_rotation(call, r, r.q, caches.slots ? caches.keys : r.k);
}

// The size of a head.
Index check_tables(const Call& call, const Operand& x, const Tensor& cos, const Tensor& sin) {
  call.require(x.rank() == 3 && cos.rank() == 3 && sin.rank() == 3,
               "x, cos and sin must be [samples, tokens, channels]");
  return 2 * call.bounded(cos.size(2), "cos's last axis", 1 << 20);
}

// The arguments that say how a product's first heads are turned.
struct Turning {
  OptionalTensor cos, sin;
  int64_t q_heads, k_heads;
  OptionalTensor q_gain, k_gain;
  double eps, gain_offset;

  void take_from(Arguments& arguments) {
    for (Tensor* table : {&cos, &sin}) arguments.take(*table);
    arguments.take(q_heads), arguments.take(k_heads);
    arguments.take(q_gain), arguments.take(k_gain);
    arguments.take(eps), arguments.take(gain_offset);
  }

  // Of the layers' results y. It is checked.
  Rotation rotation(const Call& call, const Operand& x, const std::vector<Tensor>& y, bool interleaved) const {
    const Index dim = check_tables(call, x, cos, sin);
    const Index q_columns = call.bounded(q_heads, "q_heads") * dim, k_columns = call.bounded(k_heads, "k_heads") * dim;
    const bool fits =
        y.size() > 1 ? y[0].size(2) == q_columns && y[1].size(2) == k_columns : y[0].size(2) >= q_columns + k_columns;
    call.require(q_columns > 0 && k_columns > 0 && fits, "the weights do not give ", q_heads, " and ", k_heads,
                 " heads of ", dim, " channels");
    const Tensor k = y.size() > 1 ? heads_of(y[1], 0, k_heads, dim) : heads_of(y[0], q_columns, k_heads, dim);
    const Rotation r(heads_of(y[0], 0, q_heads, dim), k, over_heads(cos), over_heads(sin), interleaved,
                     /*per_channel=*/false, {{"q_gain", q_gain}, {"k_gain", k_gain}, eps, gain_offset});
    check_rotation(call, r);
    return r;
  }
};

std::tuple<Tensor, Tensor, Tensor> linear_rotary(Tensor input, Tensor weight0, OptionalTensor bias0,
                                                 OptionalTensor weight1, OptionalTensor bias1, OptionalTensor weight2,
                                                 OptionalTensor bias2, const Turning& turning,
                                                 const Quantised& quantised, const Adapters& adapters,
                                                 bool interleaved) {
  Operand x("x", input);
  const Call call = quantised.call("_linear_rotary", x);
  call.require(weight1 || !weight2, "weight2 needs a weight1");
  std::vector<Layer> layers = siblings(weight0, bias0, weight1, bias1, weight2, bias2);
  check_layers(call, x, layers, "none", quantised);
  std::vector<Tensor> y = empty_results(call, x, layers);
  project_and_rotate(call, x, layers, y, turning.rotation(call, x, y, interleaved),
                     checked_prologue(call, x, {}, quantised), adapters);
  while (y.size() < kMaxSiblings) y.push_back(call.or_nothing({}));
  return {y[0], y[1], y[2]};
}

// Along the first axis, unless the operand broadcasts along that.
Operand sample_of(const Operand& all, Index sample) {
  if (!all || all.size(0) == 1) return all;
  Shape sizes = all.sizes;
  sizes[0] = 1;
  return all.view(sizes, all.strides, sample * all.stride(0));
}

// A sample's rows are evenly spaced in the results, but a batch's are not. So each sample has a launch.
void linear_into(Tensor input, Tensor weight0, OptionalTensor bias0, Tensor weight1, OptionalTensor bias1,
                 Tensor weight2, OptionalTensor bias2, Tensor out0, Tensor out1, Tensor out2, int64_t start,
                 OptionalTensor cos, OptionalTensor sin, int64_t q_heads, int64_t k_heads, OptionalTensor q_gain,
                 OptionalTensor k_gain, double eps, double gain_offset, bool interleaved, const Quantised& quantised) {
  const Operand x("x", input);
  const Call call = quantised.call("_linear_into", x);
  call.require(x.rank() == 3, "x must be [samples, tokens, channels]");
  call.require(bool(cos) == bool(sin) && (cos || (!q_gain && !k_gain)), "cos goes with sin, and gains need both");
  std::vector<Layer> layers = siblings(weight0, bias0, weight1, bias1, weight2, bias2);
  check_layers(call, x, layers, "none", quantised);
  call.bounded(x.size(2), "the number of inputs");
  const Prologue prologue = checked_prologue(call, x, {}, quantised);

  std::vector<Tensor> y;
  for (const Operand& out : {Operand("out0", out0), Operand("out1", out1), Operand("out2", out2)}) {
    const Index columns = call.bounded(layers[y.size()].weight.size(0), "the number of outputs");
    call.require_like_first(out);
    call.require(out.rank() == 3 && out.is_contiguous() && start >= 0 && start <= out.size(1) - x.size(1), out.name,
                 " must be contiguous, with room for ", x.size(1), " tokens from token ", start, " on");
    call.require_shape(out, {x.size(0), out.size(1), columns});
    y.push_back(out.view({x.size(0), x.size(1), columns}, out.strides, start * out.stride(1)));
  }
  std::optional<Rotation> rotation;
  if (cos)
    rotation = Turning{cos, sin, q_heads, k_heads, q_gain, k_gain, eps, gain_offset}.rotation(call, x, y, interleaved);

  for (Index sample = 0; sample < x.size(0); ++sample) {
    std::vector<Layer> own_layers = layers;
    std::vector<Tensor> own_y;
    for (const Tensor& each : y) own_y.push_back(sample_of({"y", each}, sample));
    Prologue own_prologue = prologue;
    own_prologue.scale = sample_of(prologue.scale, sample);
    if (!rotation) {
      fill_results(call, sample_of(x, sample), own_layers, own_y, own_prologue);
      continue;
    }
    Rotation r = *rotation;
    for (Operand* operand : {&r.q, &r.k, &r.cos, &r.sin}) *operand = sample_of(*operand, sample);
    project_and_rotate(call, sample_of(x, sample), own_layers, own_y, r, own_prologue, {});
  }
}

Tensor linear_cache_rotary(Tensor input, Tensor weight0, OptionalTensor bias0, Tensor weight1, OptionalTensor bias1,
                           Tensor weight2, OptionalTensor bias2, Tensor k_cache, Tensor v_cache, Tensor slots,
                           Tensor cos, Tensor sin, OptionalTensor q_gain, OptionalTensor k_gain, double eps,
                           double gain_offset, OptionalTensor x_gain, double x_eps, double x_gain_offset,
                           const Quantised& quantised, const Adapters& adapters) {
  Operand x("x", input);
  const Call call = quantised.call("_linear_cache_rotary", x);
  const Index dim = check_tables(call, x, cos, sin);
  std::vector<Layer> layers = siblings(weight0, bias0, weight1, bias1, weight2, bias2);
  check_layers(call, x, layers, "none", quantised);
  const Prologue prologue = checked_prologue(call, x, {{"x_gain", x_gain}, x_eps, x_gain_offset}, quantised);
  for (const Layer& layer : layers) {
    call.require(dim > 0 && layer.weight.size(0) % dim == 0, layer.weight.name, " does not give whole heads of ", dim,
                 " channels");
  }

  const std::vector<Tensor> y = empty_results(call, x, layers);
  const auto heads = [&](int part) { return heads_of(y[part], 0, y[part].size(2) / dim, dim); };
  Rotation rotation(heads(0), heads(1), over_heads(cos), over_heads(sin), /*interleaved=*/false, /*per_channel=*/false,
                    {{"q_gain", q_gain}, {"k_gain", k_gain}, eps, gain_offset});
  rotation.caches = {{"v", heads(2)}, {"k_cache", k_cache}, {"v_cache", v_cache}, {"slots", slots}};
  check_rotation(call, rotation);
  check_caches(call, rotation);
  project_and_rotate(call, x, layers, y, rotation, prologue, adapters);
  return y[0];
}

void implement(Library library) {
  library.add<linear_rotary>("_linear_rotary");
  library.add<linear_into>("_linear_into");
  library.add<linear_cache_rotary>("_linear_cache_rotary");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // One to three plain linears of one x, whose q and k are then turned as `_rotary` would, by tables with an entry for
  // each pair of a head. They are the first two results or, without a weight1, the first columns of the only one.
  define_product(
      library,
      "_linear_rotary(Tensor x, Tensor weight0, Tensor? bias0, Tensor? weight1, Tensor? bias1, Tensor? weight2, "
      "Tensor? bias2, Tensor cos, Tensor sin, int q_heads, int k_heads, Tensor? q_gain=None, Tensor? k_gain=None, "
      "float eps=0.0, float gain_offset=0.0",
      "(Tensor, Tensor, Tensor)", ", bool interleaved=False");

  // `_linear_rotary`, or without tables `_sibling_linear`, into the tokens from `start` on of three longer tensors.
  library.def(
      (std::string(
           "_linear_into(Tensor x, Tensor weight0, Tensor? bias0, Tensor weight1, Tensor? bias1, Tensor weight2, "
           "Tensor? bias2, Tensor(a!) out0, Tensor(b!) out1, Tensor(c!) out2, int start, Tensor? cos=None, "
           "Tensor? sin=None, int q_heads=0, int k_heads=0, Tensor? q_gain=None, Tensor? k_gain=None, float eps=0.0, "
           "float gain_offset=0.0, bool interleaved=False") +
       Quantised::schema() + ") -> ()")
          .c_str());

  // `_sibling_linear` for q, k and v, whose norm has the names that start with x, and then `_cache_rotary`. Returns q,
  // with its heads side by side.
  define_product(
      library,
      "_linear_cache_rotary(Tensor x, Tensor weight0, Tensor? bias0, Tensor weight1, Tensor? bias1, Tensor weight2, "
      "Tensor? bias2, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor cos, Tensor sin, "
      "Tensor? q_gain=None, Tensor? k_gain=None, float eps=0.0, float gain_offset=0.0, Tensor? x_gain=None, "
      "float x_eps=0.0, float x_gain_offset=0.0",
      "Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
