// Writes new keys and values into a paged cache, for flash_attn_with_kvcache. Its arguments have the names that they
// have there.
#include "cpu/kernels.h"
#include "cuda/launch/launch.h"
#include "ops/sequences.h"

namespace fusedops::ops {
namespace {

Strided heads_first(const Operand& x) {
  Strided strided = x.strided();
  std::swap(strided.strides[1], strided.strides[2]);
  return strided;
}

class Append {
 public:
  Append(Operand q, Operand k, Operand v, const Operand& k_cache, const Operand& v_cache)
      : q_(q), k_(k), v_(v), call_("flash_attn_with_kvcache", q_) {
    for (const Operand* x : std::initializer_list<const Operand*>{&q_, &k_, &v_, &k_cache, &v_cache}) {
      call_.require_like_first(*x);
      call_.require(x->rank() == 4, x->name, " has shape ", x->sizes, ", but must be [batch, tokens, heads, dim]");
      call_.bounded(x->size(3), "the head size", kMaxHeadDim);
    }
    call_.require_shape(k_cache, {k_cache.size(0), k_cache.size(1), k_cache.size(2), q_.size(3)});
    call_.require_shape(v_cache, k_cache.sizes.without_last().followed_by({v_cache.size(3)}));
    call_.require_shape(k_, {q_.size(0), k_.size(1), k_cache.size(2), k_cache.size(3)});
    call_.require_shape(v_, k_.sizes.without_last().followed_by({v_cache.size(3)}));
    call_.require(k_cache.last_axis_is_dense() && v_cache.last_axis_is_dense(),
                  "a cache's last axis must be contiguous");
    for (Operand* x : {&q_, &k_, &v_}) *x = x->last_axis_is_dense() ? *x : call_.dense_copy(*x);

    problem_ = {heads_first(q_), heads_first(k_), heads_first(v_), {}, heads_first(k_cache), heads_first(v_cache)};
    problem_.batch = call_.bounded(q_.size(0), "the batch", kMaxTokens);
    problem_.heads = call_.bounded(q_.size(2), "the number of heads");
    problem_.kv_heads = call_.bounded(k_.size(2), "the number of heads");
    problem_.tokens = call_.bounded(k_.size(1), "the number of new keys", kMaxTokens);
    problem_.head_dim = k_.size(3);
    problem_.value_dim = v_.size(3);
  }

  void set_places(const Operand& lengths, const Operand& table, const Operand& pool) {
    check_counts(call_, lengths_ = lengths, problem_.batch);
    problem_.lengths = ints_of(lengths_);
    problem_.pages = checked_pages(call_, table_ = table, pool, problem_.batch);
    for (int i = 0; !call_.on_gpu() && i < problem_.batch; ++i) {
      require_pages(call_, problem_.pages, table_, i, 0, Index(problem_.lengths[i]) + problem_.tokens);
    }
  }

  void set_rotation(const Operand& cos, const Operand& sin, bool interleaved, bool queries_advance) {
    call_.require(cos && sin, "rotary_cos and rotary_sin must be given together");
    call_.require_floating(cos);
    call_.require_on_device(sin);
    call_.require(sin.type == cos.type, "rotary_sin is ", type_name(sin.type), ", but rotary_cos is ",
                  type_name(cos.type));
    call_.require(cos.rank() == 2 && cos.size(0) > 0 && 2 * cos.size(1) <= problem_.head_dim, "rotary_cos has shape ",
                  cos.sizes, ", but must be [positions, at most half the head size]");
    call_.require_shape(sin, cos.sizes);
    problem_.cos = call_.rows(cos_ = cos);
    problem_.sin = call_.rows(sin_ = sin);
    problem_.positions = call_.bounded(cos.size(0), "the number of positions");
    problem_.pairs = cos.size(1);
    problem_.queries = call_.bounded(q_.size(1), "the number of queries", kMaxTokens);
    problem_.interleaved = interleaved;
    problem_.queries_advance = queries_advance;
    for (int i = 0; !call_.on_gpu() && i < problem_.batch; ++i) {
      const int needed = problem_.lengths[i] + greater(problem_.tokens, queries_advance ? problem_.queries : 1);
      call_.require(needed <= problem_.positions, "rotary_cos has ", problem_.positions, " positions, but sequence ", i,
                    " needs ", needed);
    }
  }

  std::tuple<Tensor, Tensor> run() {
    const Operand rotated = call_.empty(cos_ ? q_.sizes : Shape{0}, q_.type);
    const Operand new_lengths = call_.empty({problem_.batch}, ScalarType::Int);
    problem_.rotated = heads_first(rotated);
    problem_.new_lengths = static_cast<int*>(new_lengths.data);
    const Index moves = problem_.batch * problem_.sample_moves();
    if (moves == 0) {
      call_.copy(new_lengths, lengths_);
    } else if (call_.on_gpu()) {
      cuda::append(problem_, call_.stream());
    } else {
      call_.in_parallel(cpu::kernels().append, problem_, moves, problem_.head_dim);
    }
    return {rotated, new_lengths};
  }

 private:
  Operand q_, k_, v_, lengths_, table_, cos_, sin_;
  const Call call_;
  AppendProblem problem_;
};

std::tuple<Tensor, Tensor> attention_append(Tensor q, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache,
                                            Tensor lengths, Tensor table, OptionalTensor cos, OptionalTensor sin,
                                            bool interleaved, bool queries_advance) {
  const Operand pool = {"k_cache", k_cache};
  Append append({"q", q}, {"k", k}, {"v", v}, pool, {"v_cache", v_cache});
  append.set_places({"cache_seqlens", lengths}, {"block_table (or cache_batch_idx)", table}, pool);
  if (cos || sin) append.set_rotation({"rotary_cos", cos}, {"rotary_sin", sin}, interleaved, queries_advance);
  return append.run();
}

void implement(Library library) { library.add<attention_append>("_attention_append"); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(
      "_attention_append(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor lengths, "
      "Tensor table, Tensor? cos=None, Tensor? sin=None, bool interleaved=False, bool queries_advance=True) "
      "-> (Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
