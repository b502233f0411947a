// The attention ops. Where a gradient is needed, Python turns them to those of attention_training.cpp.
#include "ops/attention.h"

namespace fusedops::ops {
namespace {

Tensor attention(Tensor q, Tensor k, Tensor v, OptionalTensor mask, std::optional<double> scale, bool causal,
                 int64_t window_left, int64_t window_right, double softcap, double dropout_p, OptionalTensor bias) {
  Attention op("attention", q, k, v, /*packed=*/false);
  op.set_scores(scale, softcap, dropout_p);
  op.set_window(causal, window_left, window_right);
  op.add_bias({"bias", bias});
  op.add_mask({"mask", mask});
  return op.run();
}

Tensor attention_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, int64_t max_seqlen_q,
                        int64_t max_seqlen_k, std::optional<double> scale, bool causal, int64_t window_left,
                        int64_t window_right, double softcap, double dropout_p) {
  Attention op("attention_varlen", q, k, v, /*packed=*/true);
  op.set_scores(scale, softcap, dropout_p);
  op.set_window(causal, window_left, window_right);
  op.set_sequences({"cu_seqlens_q", cu_seqlens_q}, {"cu_seqlens_k", cu_seqlens_k}, max_seqlen_q, max_seqlen_k);
  return op.run();
}

Tensor general_attention(Tensor q, Tensor k, Tensor v, std::optional<double> scale, double softcap,
                         std::optional<int64_t> lowest_offset, std::optional<int64_t> highest_offset,
                         OptionalTensor plan_bits, OptionalTensor plan_blocks, OptionalTensor bias,
                         OptionalTensor second_bias, OptionalTensor empty_rows, double dropout_p, OptionalTensor seed) {
  Attention op("_attention", q, k, v, /*packed=*/false);
  op.set_scores(scale, softcap, dropout_p, seed);
  op.set_offsets(lowest_offset, highest_offset);
  op.set_plan({{"plan_bits", plan_bits}, {"plan_blocks", plan_blocks}});
  op.add_bias({"bias", bias});
  op.add_bias({"second_bias", second_bias});
  op.set_empty_rows({"empty_rows", empty_rows});
  return op.run();
}

Tensor packed_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor positions, int64_t padded_length,
                        std::optional<double> scale, double softcap, std::optional<int64_t> lowest_offset,
                        std::optional<int64_t> highest_offset, OptionalTensor plan_bits, OptionalTensor plan_blocks,
                        OptionalTensor bias, OptionalTensor second_bias, double dropout_p, OptionalTensor seed,
                        OptionalTensor empty_rows) {
  Attention op("_packed_attention", q, k, v, /*packed=*/true);
  op.set_scores(scale, softcap, dropout_p, seed);
  op.set_packing({{"offsets", offsets}, {"positions", positions}}, padded_length);
  op.set_offsets(lowest_offset, highest_offset);
  op.set_plan({{"plan_bits", plan_bits}, {"plan_blocks", plan_blocks}});
  op.add_bias({"bias", bias});
  op.add_bias({"second_bias", second_bias});
  op.set_empty_rows({"empty_rows", empty_rows});
  return op.run();
}

void implement(Library& library) {
  library.impl("attention", TORCH_BOX(&attention));
  library.impl("attention_varlen", TORCH_BOX(&attention_varlen));
  library.impl("_attention", TORCH_BOX(&general_attention));
  library.impl("_packed_attention", TORCH_BOX(&packed_attention));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, float? scale=None, bool causal=False, "
      "SymInt window_left=-1, SymInt window_right=-1, float softcap=0.0, float dropout_p=0.0, Tensor? bias=None) "
      "-> Tensor");
  library.def(
      "attention_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, "
      "SymInt max_seqlen_k, float? scale=None, bool causal=False, SymInt window_left=-1, SymInt window_right=-1, "
      "float softcap=0.0, float dropout_p=0.0) -> Tensor");

  // For the rewrite. A query sees the keys with lowest_offset <= key - query <= highest_offset that the plan shows.
  // `empty_rows` is the result of a query that sees none, since the graphs that we replace differ on that.
  library.def(
      "_attention(Tensor q, Tensor k, Tensor v, float? scale, float softcap, SymInt? lowest_offset, "
      "SymInt? highest_offset, Tensor? plan_bits, Tensor? plan_blocks, Tensor? bias, Tensor? second_bias, "
      "Tensor? empty_rows, float dropout_p=0.0, Tensor? seed=None) -> Tensor");

  // For skip_padding: _attention over the rows kept from a padded batch, as [rows, heads, dim]. The band and the plan
  // count packed rows. The biases and `empty_rows` keep their padded shapes.
  library.def(
      "_packed_attention(Tensor q, Tensor k, Tensor v, Tensor offsets, Tensor positions, SymInt padded_length, "
      "float? scale, float softcap, SymInt? lowest_offset, SymInt? highest_offset, Tensor? plan_bits, "
      "Tensor? plan_blocks, Tensor? bias, Tensor? second_bias, float dropout_p=0.0, Tensor? seed=None, "
      "Tensor? empty_rows=None) -> Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
