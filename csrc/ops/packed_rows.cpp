// The op through which Inductor learns how many rows skip_padding keeps.
#include "ops/call.h"

namespace fusedops::ops {
namespace {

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

void implement(Library library) { library.add<attention_rows>("_attention_rows"); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // rows[:count] and positions[:count], which is skip_padding's one read from the GPU.
  library.def("_attention_rows(Tensor rows, Tensor positions, Tensor count) -> (Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
