// Other names for the attention op: the two public ones, one behind the functions that need more, and four that stored
// programs may call.
#include "ops/attention_arguments.h"
#include "ops/call.h"

namespace fusedops::ops {
namespace {

using Number = std::optional<int64_t>;
using Scale = std::optional<double>;

AttentionArguments scoring(Tensor q, Tensor k, Tensor v, Scale scale, double softcap, double dropout_p) {
  AttentionArguments a = {std::move(q), std::move(k), std::move(v), scale, softcap};
  a.dropout_p = dropout_p;
  return a;
}

Tensor attention(Tensor q, Tensor k, Tensor v, OptionalTensor mask, Scale scale, bool causal, int64_t window_left,
                 int64_t window_right, double softcap, double dropout_p, OptionalTensor bias, OptionalTensor sinks) {
  AttentionArguments a = scoring(q, k, v, scale, softcap, dropout_p);
  a.causal = causal, a.window_left = window_left, a.window_right = window_right;
  a.mask = mask, a.bias = bias, a.sinks = sinks;
  return std::get<0>(attend("attention", a));
}

Tensor attention_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, int64_t max_seqlen_q,
                        int64_t max_seqlen_k, Scale scale, bool causal, int64_t window_left, int64_t window_right,
                        double softcap, double dropout_p, OptionalTensor sinks, OptionalTensor seqused_k,
                        OptionalTensor block_table) {
  AttentionArguments a = scoring(q, k, v, scale, softcap, dropout_p);
  a.causal = causal, a.window_left = window_left, a.window_right = window_right;
  a.cu_seqlens_q = cu_seqlens_q, a.max_seqlen_q = max_seqlen_q;
  a.cu_seqlens_k = cu_seqlens_k, a.max_seqlen_k = max_seqlen_k;
  a.sinks = sinks, a.seqused_k = seqused_k, a.block_table = block_table;
  return std::get<0>(attend("attention_varlen", a));
}

std::tuple<Tensor, OptionalTensor> differentiable(const AttentionArguments& a) {
  const auto [out, lse, log_sums] = attend(a.public_name(), a);
  return {out, lse};
}

Tensor planned(Tensor q, Tensor k, Tensor v, Scale scale, double softcap, Number lowest_offset, Number highest_offset,
               OptionalTensor plan_bits, OptionalTensor plan_blocks, OptionalTensor bias, OptionalTensor second_bias,
               OptionalTensor empty_rows, double dropout_p, OptionalTensor seed) {
  AttentionArguments a = scoring(q, k, v, scale, softcap, dropout_p);
  a.lowest_offset = lowest_offset, a.highest_offset = highest_offset;
  a.plan_bits = plan_bits, a.plan_blocks = plan_blocks;
  a.bias = bias, a.second_bias = second_bias, a.empty_rows = empty_rows, a.seed = seed;
  return std::get<0>(attend("_attention", a));
}

Tensor packed(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor positions, int64_t padded_length, Scale scale,
              double softcap, Number lowest_offset, Number highest_offset, OptionalTensor plan_bits,
              OptionalTensor plan_blocks, OptionalTensor bias, OptionalTensor second_bias, double dropout_p,
              OptionalTensor seed, OptionalTensor empty_rows) {
  AttentionArguments a = scoring(q, k, v, scale, softcap, dropout_p);
  a.offsets = offsets, a.positions = positions, a.padded_length = padded_length;
  a.lowest_offset = lowest_offset, a.highest_offset = highest_offset;
  a.plan_bits = plan_bits, a.plan_blocks = plan_blocks;
  a.bias = bias, a.second_bias = second_bias, a.empty_rows = empty_rows, a.seed = seed;
  return std::get<0>(attend("_packed_attention", a));
}

// With `positions` the offsets are those of a batch that was padded to `max_queries`. The band is the two offsets, or
// without them `causal` and the window.
AttentionArguments training(Tensor q, Tensor k, Tensor v, OptionalTensor bias, OptionalTensor mask,
                            OptionalTensor empty_rows, OptionalTensor plan_bits, OptionalTensor plan_blocks,
                            OptionalTensor query_offsets, OptionalTensor key_offsets, OptionalTensor positions,
                            OptionalTensor seed, int64_t max_queries, int64_t max_keys, bool causal,
                            int64_t window_left, int64_t window_right, Number lowest_offset, Number highest_offset,
                            Scale scale, double softcap, double dropout_p) {
  AttentionArguments a = scoring(q, k, v, scale, softcap, dropout_p);
  if (positions) {
    a.offsets = query_offsets, a.positions = positions, a.padded_length = max_queries;
  } else {
    a.cu_seqlens_q = query_offsets, a.max_seqlen_q = max_queries;
    a.cu_seqlens_k = key_offsets, a.max_seqlen_k = max_keys;
  }
  a.lowest_offset = lowest_offset, a.highest_offset = highest_offset;
  if (!lowest_offset && !highest_offset) a.causal = causal, a.window_left = window_left, a.window_right = window_right;
  a.plan_bits = plan_bits, a.plan_blocks = plan_blocks;
  a.bias = bias, a.mask = mask, a.empty_rows = empty_rows, a.seed = seed, a.with_log_sums = true;
  return a;
}

// The two ops that take the parameters of `training`.
template <class Function>
struct Training;

template <class... Parameters>
struct Training<AttentionArguments(Parameters...)> {
  static std::tuple<Tensor, Tensor> forward(Parameters... values) {
    const AttentionArguments a = training(values...);
    const auto [out, lse, log_sums] = attend(a.public_name(), a);
    return {out, log_sums};
  }

  static std::tuple<Tensor, Tensor, Tensor, Tensor> backward(Tensor d_out, Tensor out, Tensor log_sums, bool for_biases,
                                                             bool reproducible, Parameters... values) {
    AttentionArguments a = training(values...);
    a.deterministic = reproducible;
    const auto [dq, dk, dv, d_scores, deltas] = attend_backward({d_out, out, log_sums, {}, for_biases}, a);
    return {dq, dk, dv, d_scores};
  }
};

void implement(Library library) {
  library.add<attention>("attention");
  library.add<attention_varlen>("attention_varlen");
  library.add<differentiable>("_differentiable_attention");
  library.add<planned>("_attention");
  library.add<packed>("_packed_attention");
  library.add<Training<decltype(training)>::forward>("_attention_forward");
  library.add<Training<decltype(training)>::backward>("_attention_backward");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, float? scale=None, bool causal=False, "
      "SymInt window_left=-1, SymInt window_right=-1, float softcap=0.0, float dropout_p=0.0, Tensor? bias=None, "
      "Tensor? sinks=None) -> Tensor");
  library.def(
      "attention_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, "
      "SymInt max_seqlen_k, float? scale=None, bool causal=False, SymInt window_left=-1, SymInt window_right=-1, "
      "float softcap=0.0, float dropout_p=0.0, Tensor? sinks=None, Tensor? seqused_k=None, Tensor? block_table=None) "
      "-> Tensor");
  library.def(("_differentiable_attention(" + AttentionArguments::schema() + ") -> (Tensor, Tensor?)").c_str());

  library.def(
      "_attention(Tensor q, Tensor k, Tensor v, float? scale, float softcap, SymInt? lowest_offset, "
      "SymInt? highest_offset, Tensor? plan_bits, Tensor? plan_blocks, Tensor? bias, Tensor? second_bias, "
      "Tensor? empty_rows, float dropout_p=0.0, Tensor? seed=None) -> Tensor");
  library.def(
      "_packed_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor positions, SymInt padded_length, "
      "float? scale, float softcap, SymInt? lowest_offset, SymInt? highest_offset, Tensor? plan_bits, "
      "Tensor? plan_blocks, Tensor? bias, Tensor? second_bias, float dropout_p=0.0, Tensor? seed=None, "
      "Tensor? empty_rows=None) -> Tensor");
  const std::string shared =
      "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? empty_rows, Tensor? plan_bits, "
      "Tensor? plan_blocks, Tensor? query_offsets, Tensor? key_offsets, Tensor? positions, Tensor? seed, "
      "SymInt max_queries, SymInt max_keys, bool causal, SymInt window_left, SymInt window_right, "
      "SymInt? lowest_offset, SymInt? highest_offset, float? scale, float softcap, float dropout_p";
  library.def(("_attention_forward(" + shared + ") -> (Tensor, Tensor)").c_str());
  library.def(("_attention_backward(Tensor d_out, Tensor out, Tensor log_sums, bool for_biases, bool reproducible, " +
               shared + ") -> (Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
