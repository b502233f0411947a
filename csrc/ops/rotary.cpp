// The rotary ops.
#include <algorithm>
#include <limits>

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "ops/call.h"

namespace fusedops::ops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

struct Rotation {
  Operand q, k, cos, sin;
  bool interleaved, per_channel;

  Rotation(const Tensor& q, const OptionalTensor& k, const Tensor& cos, const Tensor& sin, bool interleaved,
           bool per_channel = false)
      : q("q", q), k("k", k), cos("cos", cos), sin("sin", sin), interleaved(interleaved), per_channel(per_channel) {}

  Index pairs() const { return per_channel ? cos.size(-1) / 2 : cos.size(-1); }
};

void check(const Call& call, const Rotation& r) {
  call.require(r.q.rank() >= 1 && r.q.rank() <= 4, "q has ", r.q.rank(), " axes, but must have 1 to 4");
  call.require_like_first(r.k);
  call.require_floating(r.cos);
  call.require_floating(r.sin);
  call.require(r.sin.type == r.cos.type, "sin is ", type_name(r.sin.type), ", but must be ", type_name(r.cos.type),
               " like cos");
  call.require(r.cos.rank() == r.q.rank(), "cos has shape ", r.cos.sizes, ", but must have as many axes as q's ",
               r.q.sizes, ": give it a size of 1 where it broadcasts");
  call.require_shape(r.sin, r.cos.sizes);
  call.require(!r.per_channel || r.cos.size(-1) % 2 == 0, "cos holds an odd number of channels");
  call.require(2 * r.pairs() <= r.q.size(-1), "cos holds ", r.pairs(), " pairs, but q has only ", r.q.size(-1),
               " channels: the tables hold one entry for each pair");
  call.bounded(r.q.size(-1), "q's last axis");
  for (const Operand* x : {&r.q, &r.k}) {
    if (!*x) continue;
    call.require(x->rank() == r.q.rank() && x->size(-1) == r.q.size(-1), "k has shape ", x->sizes,
                 ", but must have the rank and the last axis of q's ", r.q.sizes);
    call.require(r.cos.broadcasts_to(x->sizes.without_last().followed_by({r.cos.size(-1)})), "cos has shape ",
                 r.cos.sizes, ", which does not broadcast against ", x->name, "'s ", x->sizes);
    call.bounded(x->sizes.without_last().elements(), "the number of rows");
  }
}

// Dense, and [batch, heads, tokens, dim] that lies in memory token by token stays that way. The fake agrees.
Operand result_for(const Call& call, const Operand& x, ScalarType type) {
  if (x.rank() < 4 || x.stride(1) >= x.stride(2)) return call.empty(x.sizes, type);
  Shape strides = Shape{x.size(0), x.size(2), x.size(1), x.size(3)}.dense_strides();
  std::swap(strides[1], strides[2]);
  return call.empty(x.sizes, strides, type);
}

// Rows are visited in the order in which the result lies in memory.
RotaryOperand describe(const Rotation& r, const Operand& in, const Operand& out) {
  if (!in || in.sizes.elements() == 0) return {};
  RotaryOperand operand = {in.strided(), out.strided(), r.cos.strided(), r.sin.strided(), {1, 1, 1}};
  for (int back = 2; back <= in.rank(); ++back) operand.sizes[4 - back] = int(in.size(-back));
  if (operand.out.strides[1] < operand.out.strides[2]) {
    std::swap(operand.sizes[1], operand.sizes[2]);
    for (Strided* tensor : {&operand.in, &operand.out, &operand.cos, &operand.sin}) {
      std::swap(tensor->strides[1], tensor->strides[2]);
    }
  }
  return operand;
}

void run(const Call& call, const Rotation& r, const Operand& q_out, const Operand& k_out) {
  RotaryProblem problem = {{describe(r, r.q, q_out), describe(r, r.k, k_out)},
                           int(r.q.size(-1)),
                           int(r.pairs()),
                           r.interleaved,
                           r.per_channel};
  if (problem.operands[0].rows() == 0) std::swap(problem.operands[0], problem.operands[1]);
  const Index rows = problem.operands[0].rows() + problem.operands[1].rows();
  if (rows == 0) return;
  if (call.on_gpu()) {
    cuda::rotary(problem, call.stream());
  } else {
    call.in_parallel(cpu::kernels().rotary, problem, rows, problem.channels);
  }
}

Pair rotate_copies(const char* op, const Rotation& r, ScalarType q_type, ScalarType k_type) {
  const Call call(op, r.q);
  check(call, r);
  const Operand q_out = result_for(call, r.q, q_type);
  const Operand k_out = r.k ? result_for(call, r.k, k_type) : call.empty({0}, k_type);
  call.require_floating(q_out);
  call.require_floating(k_out);
  run(call, r, q_out, k_out);
  return {*q_out.tensor, *k_out.tensor};
}

// The axes longer than one, from the largest stride down.
std::vector<int> axes_by_stride(const Operand& x) {
  std::vector<int> axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) > 1) axes.push_back(axis);
  }
  std::sort(axes.begin(), axes.end(), [&x](int a, int b) { return x.stride(a) > x.stride(b); });
  return axes;
}

// The elements from the first to the last that `x` reaches through axes of a stride below `limit`.
Index span_below(const Operand& x, Index limit) {
  Index span = 1;
  for (const int axis : axes_by_stride(x)) span += x.stride(axis) < limit ? (x.size(axis) - 1) * x.stride(axis) : 0;
  return span;
}

bool overlaps_itself(const Operand& x) {
  const std::vector<int> axes = axes_by_stride(x);
  for (size_t i = 0; i < axes.size(); ++i) {
    const Index stride = x.stride(axes[i]);
    if (span_below(x, stride) > stride || (i > 0 && stride == x.stride(axes[i - 1]))) return true;
  }
  return false;
}

// Two tensors are apart if their whole spans are, or if their strides from some period up are all multiples of it and
// their spans within one period are: the slices of a joint projection.
bool are_apart(const Operand& a, const Operand& b) {
  constexpr Index kWhole = std::numeric_limits<Index>::max();
  const Index gap = (static_cast<char*>(b.data) - static_cast<char*>(a.data)) / size_of(a.dtype);
  if (a.sizes.elements() == 0 || b.sizes.elements() == 0) return true;
  if (gap < 0) return are_apart(b, a);
  if (gap >= span_below(a, kWhole)) return true;
  for (const int candidate : axes_by_stride(a)) {
    const Index period = greater<Index>(a.stride(candidate), 1), start = gap % period;
    bool periodic = true;
    for (const Operand* x : {&a, &b}) {
      for (const int axis : axes_by_stride(*x)) periodic &= x->stride(axis) < period || x->stride(axis) % period == 0;
    }
    if (periodic && span_below(a, period) <= start && start + span_below(b, period) <= period) return true;
  }
  return false;
}

Pair rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved) {
  return rotate_copies("rotary", {q, k, cos, sin, interleaved}, q.scalar_type(), q.scalar_type());
}

void rotary_in_place(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved) {
  const Rotation r(q, k, cos, sin, interleaved);
  const Call call("rotary_", r.q);
  check(call, r);
  for (const Operand* x : {&r.q, &r.k}) {
    call.require(x->sizes.elements() == 0 || !overlaps_itself(*x), x->name,
                 " has elements that share memory, so it cannot be written in place");
  }
  call.require(are_apart(r.q, r.k), "q and k share memory, so they cannot be written in place");
  for (const Operand* table : {&r.cos, &r.sin}) {
    const bool comparable = table->type == r.q.type;
    call.require(!comparable || (are_apart(r.q, *table) && are_apart(r.k, *table)), table->name,
                 " and q or k share memory, so they cannot be written in place");
  }
  run(call, r, r.q, r.k);
}

Pair general_rotary(Tensor q, OptionalTensor k, Tensor cos, Tensor sin, bool interleaved, bool per_channel,
                    ScalarType q_type, ScalarType k_type) {
  return rotate_copies("_rotary", {q, k, cos, sin, interleaved, per_channel}, q_type, k_type);
}

void implement(Library& library) {
  library.impl("rotary", TORCH_BOX(&rotary));
  library.impl("rotary_", TORCH_BOX(&rotary_in_place));
  library.impl("_rotary", TORCH_BOX(&general_rotary));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def("rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved=False) -> (Tensor, Tensor)");
  library.def("rotary_(Tensor(a!) q, Tensor(b!) k, Tensor cos, Tensor sin, bool interleaved=False) -> ()");

  // For the rewrite: k is optional (its result is then empty), the tables may hold an entry for each channel, and the
  // results each have any type.
  library.def(
      "_rotary(Tensor q, Tensor? k, Tensor cos, Tensor sin, bool interleaved, bool per_channel, ScalarType q_dtype, "
      "ScalarType k_dtype) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { implement(library); }

}  // namespace fusedops::ops
