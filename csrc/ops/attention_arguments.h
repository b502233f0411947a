// Every argument that attention can take. The op, its backward and each adapter fill in this one struct.
#pragma once

#include "ops/entry.h"

namespace fusedops::ops {

struct AttentionArguments {
  // [batch, heads, tokens, dim], or [tokens, heads, dim] if they are packed.
  Tensor q, k, v;
  std::optional<double> scale;
  double softcap = 0;

  // A query sees the keys with lowest_offset <= key - query <= highest_offset that the plan shows.
  std::optional<int64_t> lowest_offset, highest_offset;
  OptionalTensor plan_bits, plan_blocks;
  OptionalTensor bias, second_bias;
  OptionalTensor empty_rows;  // the result of a query that sees no key, since the graphs that we replace differ on that

  double dropout_p = 0;
  OptionalTensor seed;

  // The rows that skip_padding keeps of a padded batch. The band and the plan then count packed rows, while the biases
  // and `empty_rows` keep their padded shapes.
  OptionalTensor offsets, positions;
  int64_t padded_length = 0;

  // As the public ops have them. This band lines the last query up with the last key, and narrows the one above.
  OptionalTensor mask;
  bool causal = false;
  int64_t window_left = -1, window_right = -1;
  OptionalTensor cu_seqlens_q, cu_seqlens_k;
  int64_t max_seqlen_q = 0, max_seqlen_k = 0;

  OptionalTensor sinks;
  OptionalTensor seqused_k, block_table;  // with a table, k and v are [pages, page_size, heads, dim]
  OptionalTensor alibi_slopes;            // [heads] or [batch, heads]

  bool with_lse = false;       // also give the log-sum-exp, as [batch, heads, queries] or [heads, tokens]
  bool with_log_sums = false;  // and as the backward takes it, which AttentionProblem::log_sums describes
  bool deterministic = false;  // of the backward. The forward always is.

  bool is_packed() const { return offsets || cu_seqlens_q; }
  const char* public_name() const { return is_packed() ? "attention_varlen" : "attention"; }

  void take_from(Arguments& arguments) {
    for (Tensor* x : {&q, &k, &v}) arguments.take(*x);
    each_option([&](const char*, auto& value) { arguments.take(value); });
  }

  static std::string schema() {
    std::string text = "Tensor q, Tensor k, Tensor v";
    AttentionArguments().each_option([&](const char* declaration, auto&) { (text += ", ") += declaration; });
    return text;
  }

 private:
  // In the schema's order. Stored programs hold that, so a new one goes last.
  template <class Visit>
  void each_option(Visit visit) {
    visit("float? scale=None", scale);
    visit("float softcap=0.0", softcap);
    visit("SymInt? lowest_offset=None", lowest_offset);
    visit("SymInt? highest_offset=None", highest_offset);
    visit("Tensor? plan_bits=None", plan_bits);
    visit("Tensor? plan_blocks=None", plan_blocks);
    visit("Tensor? bias=None", bias);
    visit("Tensor? second_bias=None", second_bias);
    visit("Tensor? empty_rows=None", empty_rows);
    visit("float dropout_p=0.0", dropout_p);
    visit("Tensor? seed=None", seed);
    visit("Tensor? offsets=None", offsets);
    visit("Tensor? positions=None", positions);
    visit("SymInt padded_length=0", padded_length);
    visit("Tensor? mask=None", mask);
    visit("bool causal=False", causal);
    visit("SymInt window_left=-1", window_left);
    visit("SymInt window_right=-1", window_right);
    visit("Tensor? cu_seqlens_q=None", cu_seqlens_q);
    visit("Tensor? cu_seqlens_k=None", cu_seqlens_k);
    visit("SymInt max_seqlen_q=0", max_seqlen_q);
    visit("SymInt max_seqlen_k=0", max_seqlen_k);
    visit("Tensor? sinks=None", sinks);
    visit("Tensor? seqused_k=None", seqused_k);
    visit("Tensor? block_table=None", block_table);
    visit("Tensor? alibi_slopes=None", alibi_slopes);
    visit("bool with_lse=False", with_lse);
    visit("bool with_log_sums=False", with_log_sums);
    visit("bool deterministic=False", deterministic);
  }
};

// `op` names the caller in error messages. Gives the result, and `lse` and `log_sums` if the arguments ask for them.
using Attended = std::tuple<Tensor, OptionalTensor, OptionalTensor>;
Attended attend(const char* op, const AttentionArguments& arguments);

// What the backward takes besides.
struct AttentionResults {
  Tensor d_out, out, log_sums;
  OptionalTensor d_lse;
  bool for_biases;
};

// Gives dq, dk and dv; if `for_biases` the scores' gradient as [batch, heads, queries, keys]; and with sinks each
// query's out . d_out, shaped like `lse`. The last two are fp32.
using AttentionDerivatives = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;
AttentionDerivatives attend_backward(const AttentionResults& results, const AttentionArguments& arguments);

}  // namespace fusedops::ops
