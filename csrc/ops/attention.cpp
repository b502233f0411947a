// The one attention op: dense or packed, for inference or for training.
#include "ops/attention.h"

namespace fusedops::ops {

std::tuple<Tensor, OptionalTensor> attend(const char* op, const AttentionArguments& arguments) {
  Attention attention(op, arguments);
  const OptionalTensor log_sums = arguments.with_lse ? attention.keep_log_sums() : Tensor();
  return {attention.run(), log_sums};
}

namespace {

std::tuple<Tensor, OptionalTensor> flash_attention(const AttentionArguments& arguments) {
  return attend(arguments.public_name(), arguments);
}

void implement(Library library) { library.add<flash_attention>("_flash_attention"); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(("_flash_attention(" + AttentionArguments::schema() + ") -> (Tensor, Tensor?)").c_str());
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
