// The attention op's backward.
#include "ops/attention.h"

namespace fusedops::ops {
namespace {

class Backward : Attention {
 public:
  explicit Backward(const AttentionArguments& arguments) : Attention(arguments.public_name(), arguments) {
    call_.require(arguments.dropout_p == 0 || arguments.seed, "dropout needs a seed");
  }

  AttentionDerivatives run(Operand d_out, Operand out, Operand log_sums, bool for_biases, bool reproducible) {
    for (const Operand* operand : {&d_out, &out}) {
      call_.require_like_first(*operand);
      call_.require_shape(*operand, q_.sizes);
    }
    call_.require_on_device(log_sums);
    call_.require_shape(log_sums, log_sums_shape());
    call_.require(log_sums.dtype == Dtype::kFloat32, "log_sums must be float32");
    if (!log_sums.is_contiguous() || !cuda::is_aligned(log_sums.strided(), 2)) log_sums = call_.dense_copy(log_sums);

    const Operand dq = empty_like(q_), dk = empty_like(k_), dv = empty_like(v_);
    const Operand d_scores =
        for_biases ? call_.zeros(scores(), ScalarType::Float) : call_.empty({0}, ScalarType::Float);
    const AttentionDerivatives results = {dq, dk, dv, d_scores};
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

AttentionDerivatives flash_attention_backward(Tensor d_out, Tensor out, Tensor log_sums, bool for_biases,
                                              bool reproducible, const AttentionArguments& arguments) {
  return attend_backward({d_out, out, log_sums, for_biases, reproducible}, arguments);
}

void implement(Library library) { library.add<flash_attention_backward>("_flash_attention_backward"); }

}  // namespace

AttentionDerivatives attend_backward(const AttentionResults& results, const AttentionArguments& arguments) {
  return Backward(arguments).run({"d_out", results.d_out}, {"out", results.out}, {"log_sums", results.log_sums},
                                 results.for_biases, results.reproducible);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  const std::string results = "Tensor d_out, Tensor out, Tensor log_sums, bool for_biases, bool reproducible, ";
  library.def(
      ("_flash_attention_backward(" + results + AttentionArguments::schema() + ") -> (Tensor, Tensor, Tensor, Tensor)")
          .c_str());
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
