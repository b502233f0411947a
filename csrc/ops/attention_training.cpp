// Attention's forward that keeps the log-sum-exp, and its backward. They serve every form of attention.
#include "ops/attention.h"

namespace fusedops::ops {
namespace {

using Number = std::optional<int64_t>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The arguments that both ops take, once as C++ parameters and once by name.
#define FUSEDOPS_PARAMETERS                                                                                           \
  Tensor q, Tensor k, Tensor v, OptionalTensor bias, OptionalTensor mask, OptionalTensor empty_rows,                  \
      OptionalTensor plan_bits, OptionalTensor plan_blocks, OptionalTensor query_offsets, OptionalTensor key_offsets, \
      OptionalTensor positions, OptionalTensor seed, int64_t max_queries, int64_t max_keys, bool causal,              \
      int64_t window_left, int64_t window_right, Number lowest_offset, Number highest_offset,                         \
      std::optional<double> scale, double softcap, double dropout_p
#define FUSEDOPS_ARGUMENTS                                                                                           \
  q, k, v, bias, mask, empty_rows, plan_bits, plan_blocks, query_offsets, key_offsets, positions, seed, max_queries, \
      max_keys, causal, window_left, window_right, lowest_offset, highest_offset, scale, softcap, dropout_p

class Training : Attention {
 public:
  explicit Training(FUSEDOPS_PARAMETERS)
      : Attention(query_offsets ? "attention_varlen" : "attention", q, k, v, query_offsets.has_value()) {
    call_.require(dropout_p == 0 || seed, "dropout needs a seed");
    set_scores(scale, softcap, dropout_p, seed);
    if (positions) {
      set_packing({{"offsets", query_offsets}, {"positions", positions}}, max_queries);
    } else if (packed_) {
      call_.require(key_offsets && !bias && !mask && !plan_bits, "packed sequences take two offsets, and no mask");
      set_sequences({"cu_seqlens_q", query_offsets}, {"cu_seqlens_k", key_offsets}, max_queries, max_keys);
    }
    lowest_offset || highest_offset ? set_offsets(lowest_offset, highest_offset)
                                    : set_window(causal, window_left, window_right);
    set_plan({{"plan_bits", plan_bits}, {"plan_blocks", plan_blocks}});
    add_bias({"bias", bias});
    add_mask({"mask", mask});
    set_empty_rows({"empty_rows", empty_rows});
  }

  std::tuple<Tensor, Tensor> forward() {
    const Operand log_sums = call_.empty(log_sums_shape(), ScalarType::Float);
    problem_.log_sums = heads_of(log_sums);
    return {run(), *log_sums.tensor};
  }

  Gradients backward(Operand d_out, Operand out, Operand log_sums, bool for_biases, bool reproducible) {
    for (const Operand* operand : {&d_out, &out}) {
      call_.require_like_first(*operand);
      call_.require_shape(*operand, q_.sizes);
    }
    call_.require_on_device(log_sums);
    call_.require_shape(log_sums, log_sums_shape());
    call_.require(log_sums.dtype == Dtype::kFloat32, "log_sums must be float32");
    if (!log_sums.tensor->is_contiguous() || !cuda::is_aligned(log_sums.strided(), 2))
      log_sums = call_.dense_copy(log_sums);

    const Operand dq = empty_like(q_), dk = empty_like(k_), dv = empty_like(v_);
    const Operand d_scores =
        for_biases ? call_.zeros(scores(), ScalarType::Float) : call_.empty({0}, ScalarType::Float);
    const Gradients results = {*dq.tensor, *dk.tensor, *dv.tensor, *d_scores.tensor};
    const bool idle = q_.sizes.elements() == 0 || k_.sizes.elements() == 0;
    if (idle || (packed_ && !call_.on_gpu())) {  // the CPU's kernel never visits keys past the last offset
      for (const Operand* result : {&dq, &dk, &dv}) call_.clear(*result);
    }
    if (idle) return results;

    read_inputs();
    problem_.out = readable(out);
    problem_.log_sums = heads_of(log_sums);
    const AttentionGradients gradients = {problem_,     readable(d_out), heads_of(dq),
                                          heads_of(dk), heads_of(dv),    for_biases ? d_scores.strided() : Strided{},
                                          reproducible};
    if (call_.on_gpu()) {
      cuda::attention_backward(gradients, call_.stream(), call_.workspace());
    } else {
      differentiate_on_cpu(gradients);
    }
    return results;
  }

 private:
  Shape log_sums_shape() const { return q_.sizes.without_last().followed_by({2}); }

  void differentiate_on_cpu(const AttentionGradients& gradients) const {
    const auto kernel = cpu::kernels().attention_backward;
    const Index items = Index(problem_.batch) * problem_.kv_heads;
    std::atomic<Index> next = 0;
    call_.in_parallel(items, Index(problem_.keys) * problem_.queries, [&](Index, Index) {
      std::vector<cpu::ScratchLine> scratch;
      for (Index item; (item = next++) < items;) {
        const Index keys = problem_.sequence(item / problem_.kv_heads).keys;
        scratch.resize(keys * cpu::scratch_lines(problem_.head_dim) + 1);
        kernel(gradients, item, scratch.data());
      }
    });
  }
};

std::tuple<Tensor, Tensor> forward(FUSEDOPS_PARAMETERS) { return Training(FUSEDOPS_ARGUMENTS).forward(); }

Gradients backward(Tensor d_out, Tensor out, Tensor log_sums, bool for_biases, bool reproducible, FUSEDOPS_PARAMETERS) {
  return Training(FUSEDOPS_ARGUMENTS)
      .backward({"d_out", d_out}, {"out", out}, {"log_sums", log_sums}, for_biases, reproducible);
}

void implement(Library& library) {
  library.impl("_attention_forward", TORCH_BOX(&forward));
  library.impl("_attention_backward", TORCH_BOX(&backward));
}

}  // namespace

// `mask` is boolean, or a second bias. With offsets the tensors are packed, and with `positions` they are the rows of
// a batch that was padded to `max_queries`. The band is the two offsets, or without them `causal` and the window.
STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  const std::string shared =
      "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor? empty_rows, Tensor? plan_bits, "
      "Tensor? plan_blocks, Tensor? query_offsets, Tensor? key_offsets, Tensor? positions, Tensor? seed, "
      "SymInt max_queries, SymInt max_keys, bool causal, SymInt window_left, SymInt window_right, "
      "SymInt? lowest_offset, SymInt? highest_offset, float? scale, float softcap, float dropout_p";
  library.def(("_attention_forward(" + shared + ") -> (Tensor, Tensor)").c_str());

  // Gives dq, dk and dv, and if `for_biases` the scores' gradient as [batch, heads, queries, keys] in fp32.
  library.def(("_attention_backward(Tensor d_out, Tensor out, Tensor log_sums, bool for_biases, bool reproducible, " +
               shared + ") -> (Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
