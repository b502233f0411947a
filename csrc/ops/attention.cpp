// The one attention op: dense or packed, for inference or for training.
#include "ops/attention.h"

namespace fusedops::ops {
namespace {

class Forward : Attention {
 public:
  using Attention::Attention;

  Attended run(bool with_lse, bool with_log_sums) {
    const Operand out = empty_heads(out_shape());
    const Operand lse = with_lse ? call_.empty(lse_shape(), ScalarType::Float) : Operand();
    const Operand log_sums = with_log_sums ? call_.empty(log_sums_shape(), ScalarType::Float) : Operand();
    if (out.sizes.elements() == 0) return {out, lse, log_sums};
    read_inputs();
    const Operand written = writable(out);
    problem_.out = heads_of(written);
    problem_.lse = by_query(lse);
    if (with_log_sums) problem_.log_sums = heads_of(log_sums);

    if (call_.on_gpu()) {
      cuda::attention(problem_, call_.stream(), call_.workspace());
    } else if (problem_.decodes(cpu::kMaxDecodeQueries)) {
      share_out(cpu::kernels().decode, Index(problem_.sequences()) * problem_.kv_heads, 1);
    } else {
      share_out(cpu::kernels().attention, cpu::attention_items(problem_), cpu::kTileQueries);
    }
    copy_back(out, written);
    return {out, lse, log_sums};
  }

 private:
  // Masks and lengths make items uneven, so each thread takes the next one as it becomes free.
  void share_out(void (*kernel)(const AttentionProblem&, Index, Index), Index items, Index queries) const {
    std::atomic<Index> next = 0;
    call_.in_parallel(items, queries * greater(problem_.keys, 1) * problem_.head_dim, [&](Index, Index) {
      for (Index item; (item = next++) < items;) kernel(problem_, item, item + 1);
    });
  }
};

Attended flash_attention(const AttentionArguments& arguments) { return attend(arguments.public_name(), arguments); }

void implement(Library library) { library.add<flash_attention>("_flash_attention"); }

}  // namespace

Attended attend(const char* op, const AttentionArguments& arguments) {
  return Forward(op, arguments).run(arguments.with_lse, arguments.with_log_sums);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(("_flash_attention(" + AttentionArguments::schema() + ") -> (Tensor, Tensor?, Tensor?)").c_str());
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
