// The rotary ops.
#include "ops/rotary.h"

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "ops/norm.h"
#include "ops/overlap.h"

namespace fusedops::ops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

// Dense, and [batch, heads, tokens, dim] that lies in memory token by token stays that way. The fake agrees.
Operand result_for(const Call& call, const Operand& x, ScalarType type) {
  if (x.rank() < 4 || x.stride(1) >= x.stride(2)) return call.empty(x.sizes, type);
  Shape strides = Shape{x.size(0), x.size(2), x.size(1), x.size(3)}.dense_strides();
  std::swap(strides[1], strides[2]);
  return call.empty(x.sizes, strides, type);
}

// Rows are visited in the order in which a new result lies in memory.
RotaryOperand describe(const Rotation& r, const Operand& in, const Operand& out, Index pairs, Rows gain, bool cached) {
  if (!in) return {};
  RotaryOperand operand = {in.strided(), out.strided(), r.cos.strided(), r.sin.strided(), {1, 1, 1},
                           int(pairs),   gain,          cached};
  for (int back = 2; back <= in.rank(); ++back) operand.sizes[4 - back] = int(in.size(-back));
  if (!cached && operand.out.strides[1] < operand.out.strides[2]) {
    std::swap(operand.sizes[1], operand.sizes[2]);
    for (Strided* tensor : {&operand.in, &operand.out, &operand.cos, &operand.sin}) {
      std::swap(tensor->strides[1], tensor->strides[2]);
    }
  }
  return operand;
}

Pair rotate_copies(const char* op, const Rotation& r, ScalarType q_type, ScalarType k_type) {
  const Call call(op, r.q);
  check_rotation(call, r);
  const Operand q_out = result_for(call, r.q, q_type);
  const Operand k_out = r.k ? result_for(call, r.k, k_type) : call.empty({0}, k_type);
  run_rotation(call, r, q_out, k_out);
  return {q_out, k_out};
}

Pair rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved) {
  return rotate_copies("rotary", {q, k, cos, sin, interleaved}, q.type, q.type);
}

void rotary_in_place(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved) {
  const Rotation r(q, k, cos, sin, interleaved);
  const Call call("rotary_", r.q);
  check_rotation(call, r);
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
  run_rotation(call, r, r.q, r.k);
}

Pair general_rotary(Tensor q, OptionalTensor k, Tensor cos, Tensor sin, bool interleaved, bool per_channel,
                    int64_t q_type, int64_t k_type, OptionalTensor q_gain, OptionalTensor k_gain, double eps,
                    double gain_offset) {
  const HeadNorm norm = {{"q_gain", q_gain}, {"k_gain", k_gain}, eps, gain_offset};
  return rotate_copies("_rotary", {q, k, cos, sin, interleaved, per_channel, norm}, type_numbered(q_type),
                       type_numbered(k_type));
}

Tensor rotary_to_cache(Tensor q, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, Tensor slots, Tensor cos,
                       Tensor sin, bool interleaved, bool per_channel, int64_t q_type, OptionalTensor q_gain,
                       OptionalTensor k_gain, double eps, double gain_offset) {
  Rotation r(q, k, cos, sin, interleaved, per_channel, {{"q_gain", q_gain}, {"k_gain", k_gain}, eps, gain_offset});
  r.caches = {{"v", v}, {"k_cache", k_cache}, {"v_cache", v_cache}, {"slots", slots}};
  const Call call("_cache_rotary", r.q);
  check_rotation(call, r);
  check_caches(call, r);
  const Operand q_out = result_for(call, r.q, type_numbered(q_type));
  run_rotation(call, r, q_out, r.caches.keys);
  return q_out;
}

void implement(Library library) {
  library.add<rotary>("rotary");
  library.add<rotary_in_place>("rotary_");
  library.add<general_rotary>("_rotary");
  library.add<rotary_to_cache>("_cache_rotary");
}

}  // namespace

void check_rotation(const Call& call, const Rotation& r) {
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
  const HeadNorm& norm = r.norm;
  require_eps(call, norm.eps);
  call.require(norm.k_gain.type == (r.k ? norm.q_gain.type : ScalarType::Undefined),
               "q and k need gains of one type, or none");
  for (const Operand* gain : {&norm.q_gain, &norm.k_gain}) {
    call.require_floating(*gain);
    call.require_shape(*gain, {r.q.size(-1)});
  }
}

void check_caches(const Call& call, const Rotation& r) {
  const auto& [v, keys, values, slots] = r.caches;
  call.require(r.k.rank() == 4 && keys.rank() == 4, "k and the caches must be [batch, heads, tokens, dim]");
  call.require_like_first(v);
  call.require_shape(v, r.k.sizes);
  for (const Operand* cache : {&keys, &values}) {
    call.require_floating(*cache);
    call.require_shape(*cache,
                       {r.k.size(0), r.k.size(1), call.bounded(keys.size(2), "the cache's length"), r.k.size(3)});
    call.require(cache->type == keys.type && !overlaps_itself(*cache), cache->name,
                 " must have k_cache's type, and no elements that share memory");
  }
  call.require(are_apart(keys, values), "the two caches share memory");
  call.require_on_device(slots);
  call.require_shape(slots, {r.k.size(2)});
  call.require(slots.type == ScalarType::Long && slots.last_axis_is_dense(), "slots must be int64 and dense");
  for (Index i = 0; !call.on_gpu() && i < slots.size(0); ++i) {
    const Index slot = static_cast<const Index*>(slots.data)[i];
    call.require(slot >= 0 && slot < keys.size(2), "index ", slot, " is out of bounds for a cache of ", keys.size(2),
                 " tokens");
  }
}

void run_rotation(const Call& call, const Rotation& r, const Operand& q_out, const Operand& k_out) {
  HeadNorm norm = r.norm;
  const Caches& caches = r.caches;
  const bool cached = bool(caches.slots);
  const RotaryProblem problem = {{describe(r, r.q, q_out, r.pairs(), call.rows(norm.q_gain), false),
                                  describe(r, r.k, k_out, r.pairs(), call.rows(norm.k_gain), cached),
                                  describe(r, caches.v, caches.values, 0, {}, true)},
                                 int(r.q.size(-1)),
                                 r.interleaved,
                                 r.per_channel,
                                 float(norm.eps),
                                 float(norm.gain_offset),
                                 static_cast<const Index*>(caches.slots.data),
                                 cached ? caches.keys.size(2) : 0};
  Index rows = 0;
  for (const RotaryOperand& operand : problem.operands) rows += operand.rows();
  if (rows == 0 || problem.channels == 0) return;
  if (call.on_gpu()) {
    cuda::rotary(problem, call.stream());
  } else {
    call.in_parallel(cpu::kernels().rotary, problem, rows, problem.channels);
  }
}

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def("rotary(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved=False) -> (Tensor, Tensor)");
  library.def("rotary_(Tensor(a!) q, Tensor(b!) k, Tensor cos, Tensor sin, bool interleaved=False) -> ()");

  // For the rewrite: k is optional (its result is then empty), the tables may hold an entry for each channel, and the
  // results each have any type. With gains, each row is RMS-normalised first.
  library.def(
      "_rotary(Tensor q, Tensor? k, Tensor cos, Tensor sin, bool interleaved, bool per_channel, int q_dtype, "
      "int k_dtype, Tensor? q_gain=None, Tensor? k_gain=None, float eps=0.0, float gain_offset=0.0) -> (Tensor, "
      "Tensor)");

  // _rotary, with k's result and v written to their caches as index_copy_(2, slots, ...) would. Returns q's result.
  library.def(
      "_cache_rotary(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, Tensor cos, "
      "Tensor sin, bool interleaved, bool per_channel, int q_dtype, Tensor? q_gain=None, Tensor? k_gain=None, "
      "float eps=0.0, float gain_offset=0.0) -> Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
