// The ops through which Inductor learns how many rows skip_padding keeps.
#include "cuda/launch/launch.h"
#include "ops/call.h"

namespace fusedops::ops {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> kept_rows(Tensor flags, int64_t least_tokens) {
  Operand kept("kept", flags);
  const Call call("_attention_kept_rows", kept, /*floating=*/false);
  call.require(kept.rank() == 2 && kept.type == ScalarType::Bool, "kept must be a [batch, length] of bool");
  const int batch = call.bounded(kept.size(0), "the batch"),
            tokens = call.bounded(kept.sizes.elements(), "the number of tokens");
  const bool keeps_all = tokens < least_tokens;
  if (!kept.is_contiguous()) kept = call.dense_copy(kept);
  const Operand samples = call.empty({tokens}, ScalarType::Long), positions = call.empty({tokens}, ScalarType::Long);
  const Operand slots = call.empty(kept.sizes, ScalarType::Long), offsets = call.empty({batch + 1}, ScalarType::Int);
  const KeptRowsProblem problem = {keeps_all ? nullptr : static_cast<const unsigned char*>(kept.data),
                                   tokens,
                                   int(kept.size(1)),
                                   static_cast<Index*>(samples.data),
                                   static_cast<Index*>(positions.data),
                                   static_cast<Index*>(slots.data),
                                   static_cast<int*>(offsets.data)};
  int count = 0;
  if (tokens == 0) {
    call.clear(offsets);
  } else if (call.on_gpu()) {
    cuda::number_kept_rows(problem, call.stream());
    count = keeps_all ? tokens : call.read(offsets.view({}, {}, batch));
  } else {
    for (int token = 0; token < tokens; ++token) problem.place(token, count += problem.keeps(token));
  }
  return {samples.view({count}, {1}), positions.view({count}, {1}), slots, offsets};
}

std::tuple<Tensor, Tensor> attention_rows(Tensor all_rows, Tensor all_positions, Tensor counted) {
  const Operand given("rows", all_rows), places("positions", all_positions), count("count", counted);
  const Call call("_attention_rows", given, /*floating=*/false);
  call.require(given.rank() == 1 && given.type == ScalarType::Long, "rows must be a vector of int64");
  call.require_like_first(places);
  call.require_shape(places, given.sizes);
  call.require_on_device(count);
  call.require(count.type == ScalarType::Int && count.sizes.elements() == 1, "count must be one int32");
  // Copied before the wait, since the GPU stands idle from then until its next work arrives.
  const Operand rows = call.dense_copy(given), positions = call.dense_copy(places);
  const Index kept = call.read(count);
  call.require(kept >= 0 && kept <= rows.size(0), "count is ", kept, ", but there are ", rows.size(0), " rows");
  return {rows.view({kept}, {1}), positions.view({kept}, {1})};
}

void implement(Library library) {
  library.add<kept_rows>("_attention_kept_rows");
  library.add<attention_rows>("_attention_rows");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // The samples, positions, slots and offsets of common/kept_rows.h. This is skip_padding's one read from the GPU.
  library.def("_attention_kept_rows(Tensor kept, int least_tokens=0) -> (Tensor, Tensor, Tensor, Tensor)");

  // For stored programs, which number the rows themselves: rows[:count] and positions[:count].
  library.def("_attention_rows(Tensor rows, Tensor positions, Tensor count) -> (Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
