// The attention op's backward.
#include "ops/attention.h"

namespace fusedops::ops {
namespace {

class Backward : Attention {
 public:
  explicit Backward(const AttentionArguments& arguments) : Attention(arguments.public_name(), arguments) {
    call_.require(arguments.dropout_p == 0 || arguments.seed, "dropout needs a seed");
    call_.require(!paged_, "there is no gradient through block_table");
    call_.require(!call_.on_gpu() || cuda::attention_backward_fits(q_.dtype, q_.size(-1), v_.size(-1), call_.card()),
                  "this card has too little shared memory for the float32 gradient of heads of ", q_.size(-1), " and ",
                  v_.size(-1), ": use float16 or bfloat16");
  }

  AttentionDerivatives run(Operand d_out, Operand out, Operand log_sums, Operand d_lse, bool for_biases,
                           bool reproducible) {
    for (const Operand* operand : {&d_out, &out}) {
      call_.require_like_first(*operand);
      call_.require_shape(*operand, out_shape());
    }
    call_.require_on_device(d_lse);
    call_.require_shape(d_lse, lse_shape());
    call_.require(!d_lse || d_lse.dtype == Dtype::kFloat32, "d_lse must be float32");
    call_.require_on_device(log_sums);
    call_.require_shape(log_sums, log_sums_shape());
    call_.require(log_sums.dtype == Dtype::kFloat32, "log_sums must be float32");
    if (!log_sums.is_contiguous() || !cuda::is_aligned(log_sums.strided(), 2)) log_sums = call_.dense_copy(log_sums);

    const Operand dq = empty_heads(q_.sizes), dk = empty_heads(k_.sizes), dv = empty_heads(v_.sizes);
    const auto floats = [&](bool wanted, const Shape& sizes) {
      return wanted ? call_.zeros(sizes, ScalarType::Float) : call_.empty({0}, ScalarType::Float);
    };
    const bool has_sinks = problem_.sinks.dtype != Dtype::kNone;
    const Operand d_scores = floats(for_biases, scores()), deltas = floats(has_sinks, lse_shape());
    const AttentionDerivatives results = {dq, dk, dv, d_scores, deltas};
    const bool idle = q_.sizes.elements() == 0 || k_.sizes.elements() == 0;
    // No kernel visits the keys that a sequence does not use, nor the CPU's any rows past the last offset.
    if (idle || used_keys_ || (packed_ && !call_.on_gpu())) {
      for (const Operand* result : {&dq, &dk, &dv}) call_.clear(*result);
    }
    if (idle) return results;

    read_inputs();
    problem_.out = readable(out);
    problem_.log_sums = heads_of(log_sums);
    const Operand written[] = {writable(dq), writable(dk), writable(dv)};
    AttentionGradients gradients = {problem_, readable(d_out), heads_of(written[0]), heads_of(written[1]),
                                    heads_of(written[2])};
    if (for_biases) gradients.d_scores = d_scores.strided();
    if (has_sinks) gradients.deltas = by_query(deltas);
    gradients.d_lse = by_query(d_lse);
    gradients.reproducible = reproducible;
    if (call_.on_gpu()) {
      cuda::attention_backward(gradients, call_.stream(), call_.workspace());
    } else {
      differentiate_on_cpu(gradients);
    }
    copy_back(dq, written[0]);
    copy_back(dk, written[1]);
    copy_back(dv, written[2]);
    return results;
  }

 private:
  void differentiate_on_cpu(const AttentionGradients& gradients) const {
    const auto kernel = cpu::kernels().attention_backward;
    const Index items = Index(problem_.batch) * problem_.kv_heads;
    std::atomic<Index> next = 0;
    call_.in_parallel(items, Index(problem_.keys) * problem_.queries, [&](Index, Index) {
      std::vector<cpu::ScratchLine> scratch;
      for (Index item; (item = next++) < items;) {
        const Index keys = problem_.sequence(item / problem_.kv_heads).keys;
        scratch.resize(keys * cpu::scratch_lines(problem_) + 1);
        kernel(gradients, item, scratch.data());
      }
    });
  }
};

AttentionDerivatives flash_attention_backward(Tensor d_out, Tensor out, Tensor log_sums, OptionalTensor d_lse,
                                              bool for_biases, const AttentionArguments& arguments) {
  return attend_backward({d_out, out, log_sums, d_lse, for_biases}, arguments);
}

void implement(Library library) { library.add<flash_attention_backward>("_flash_attention_backward"); }

}  // namespace

AttentionDerivatives attend_backward(const AttentionResults& results, const AttentionArguments& arguments) {
  return Backward(arguments).run({"d_out", results.d_out}, {"out", results.out}, {"log_sums", results.log_sums},
                                 {"d_lse", results.d_lse}, results.for_biases, arguments.deterministic);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  const std::string results = "Tensor d_out, Tensor out, Tensor log_sums, Tensor? d_lse, bool for_biases, ";
  library.def(("_flash_attention_backward(" + results + AttentionArguments::schema() +
               ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
