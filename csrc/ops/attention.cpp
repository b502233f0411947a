// The one attention op: dense or packed, for inference or for training.
#include "ops/attention.h"

namespace fusedops::ops {

std::tuple<Tensor, OptionalTensor> attend(const char* op, const AttentionArguments& arguments) {
  Attention attention(op, arguments);
  const OptionalTensor log_sums = arguments.with_lse ? attention.keep_log_sums() : OptionalTensor();
  return {attention.run(), log_sums};
}

namespace {

void flash_attention(StableIValue* stack, uint64_t, uint64_t) {
  const auto arguments = AttentionArguments::take_from(stack);
  torch::stable::detail::box_from_tuple(stack, attend(arguments.public_name(), arguments));
}

void implement(Library& library) { library.impl("_flash_attention", flash_attention); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(("_flash_attention(" + AttentionArguments::schema() + ") -> (Tensor, Tensor?)").c_str());
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
