#include "ops/adapters.h"

#include <algorithm>

#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"
#include "ops/blas.h"

namespace fusedops::ops {
namespace {

struct Checked {
  Operand x, a, b;
  double scale;
  Layer* layer;
  bool is_up;
};

Checked checked(const Call& call, const Operand& x, const Adapters::Adapter& adapter, int index, Layer* layer,
                bool is_up) {
  const char* const names[kMaxSiblings][3] = {{"adapter_x0", "adapter_a0", "adapter_b0"},
                                              {"adapter_x1", "adapter_a1", "adapter_b1"},
                                              {"adapter_x2", "adapter_a2", "adapter_b2"}};
  const Operand input(names[index][0], adapter.x), a(names[index][1], adapter.a), b(names[index][2], adapter.b);
  call.require(layer != nullptr, "adapter ", index, " has no weight");
  call.require(b && (a || (input && adapter.scale == 1.0)), "adapter ", index,
               " needs its b, and its a or else an x of that rank and no scale");
  for (const Operand* operand : {&input, &a, &b}) call.require_floating(*operand);
  call.require(b.rank() == 2, b.name, " has shape ", b.sizes, ", but must be [outputs, rank]");
  const Index rank = call.bounded(b.size(1), "an adapter's rank", 1 << 20);
  call.require_shape(b, {layer->weight.size(0), rank});
  call.require_shape(a, {rank, x.size(-1)});
  call.require_shape(input, x.sizes.without_last().followed_by({a ? x.size(-1) : rank}));
  return {input, a, b, adapter.scale, layer, is_up};
}

std::vector<Checked> checked(const Call& call, const Operand& x, std::vector<Layer>& layers, const Adapters& adapters) {
  std::vector<Checked> found;
  const int per_layer = layers[0].up_weight ? 2 : 1;
  for (int index = 0; index < kMaxSiblings; ++index) {
    const Adapters::Adapter& adapter = adapters.each[index];
    if (!adapter.x && !adapter.a && !adapter.b) continue;
    Layer* layer = size_t(index / per_layer) < layers.size() ? &layers[index / per_layer] : nullptr;
    const Checked own = checked(call, x, adapter, index, layer, index % per_layer == 1);
    if (own.b.sizes.elements() > 0 && x.sizes.without_last().elements() > 0) found.push_back(own);
  }
  return found;
}

Operand empty_in_whole_runs(const Call& call, Index rows, Index columns) {
  constexpr Index kRun = cuda::kWidestRun;
  return call.empty({rows, columns}, {ceil_div(columns, kRun) * kRun, 1}, call.type());
}

// In the call's type, and on a GPU with every row aligned.
Operand in_whole_runs(const Call& call, const Operand& matrix) {
  const bool is_aligned =
      matrix.stride(1) == 1 && cuda::is_aligned(matrix.data, matrix.dtype, matrix.stride(0), cuda::kWidestRun);
  if (matrix.type == call.type() && (is_aligned || !call.on_gpu())) return matrix;
  const Operand copy = empty_in_whole_runs(call, matrix.size(0), matrix.size(1));
  call.copy(copy, matrix);
  return copy;
}

// One launch of ours then makes every first product, from the matrices as they lie.
bool has_few_rows(const Call& call, const Operand& x, const Prologue& prologue, const std::vector<Checked>& adapters) {
  const auto suits = [&](const Checked& adapter) {
    return !adapter.x && adapter.a.type == adapters[0].a.type && adapter.b.type == adapters[0].b.type;
  };
  return call.on_gpu() && x.dtype != Dtype::kFloat32 && x.sizes.without_last().elements() <= FewRowsParams::kMaxRows &&
         (!prologue.gain || prologue.gain.type == x.type) && std::all_of(adapters.begin(), adapters.end(), suits);
}

void add_for_few_rows(const Call& call, Operand& x, Prologue& prologue, std::vector<Checked>& adapters) {
  const Index rows = x.sizes.without_last().elements();
  LowRankProblem problem = {call.rows(x),        call.rows(prologue.gain),
                            float(prologue.eps), float(prologue.gain_offset),
                            int(rows),           call.bounded(x.size(-1), "the number of inputs")};
  LowRankProblem::Adapter* next = problem.adapters;
  for (Checked& adapter : adapters) {
    Operand low = call.empty({rows, adapter.b.size(1)}, ScalarType::Float);
    *next++ = {call.rows(adapter.a), call.rows(low), int(low.size(1)), float(adapter.scale)};
    call.rows(adapter.b);
    adapter.layer->terms.push_back({low, adapter.b, adapter.is_up});
  }
  cuda::low_rank(problem, call.stream());
}

}  // namespace

std::string Adapters::schema() {
  std::string text;
  for (const std::string index : {"0", "1", "2"}) {
    for (const char* name : {"x", "a", "b"}) text += std::string(", Tensor? adapter_") + name + index + "=None";
    text += ", float adapter_scale" + index + "=1.0";
  }
  return text;
}

void define_product(torch::stable::detail::StableLibrary& library, const std::string& start, const char* results,
                    const char* later) {
  library.def((start + Quantised::schema() + Adapters::schema() + later + ") -> " + results).c_str());
}

void add_adapters(const Call& call, Operand& x, std::vector<Layer>& layers, Prologue& prologue,
                  const Adapters& adapters) {
  std::vector<Checked> found = checked(call, x, layers, adapters);
  if (found.empty()) return;
  widen(call, x, prologue.scale);
  if (has_few_rows(call, x, prologue, found)) return add_for_few_rows(call, x, prologue, found);
  normalise(call, x, prologue);
  for (const Checked& adapter : found) {
    const Operand input = as_matrix(call, adapter.x ? adapter.x : x);
    const Operand low =
        adapter.a ? empty_in_whole_runs(call, input.size(0), adapter.b.size(1)) : in_whole_runs(call, input);
    if (adapter.a) library_product(call, low, call.cast(input), transposed(call.cast(adapter.a)), {}, adapter.scale);
    const Operand& weight = adapter.layer->weight;
    const Operand b =
        weight.stride(1) == 1 ? in_whole_runs(call, adapter.b) : transposed(in_whole_runs(call, transposed(adapter.b)));
    adapter.layer->terms.push_back({low, b, adapter.is_up});
  }
}

}  // namespace fusedops::ops
