// An RMSNorm across all the heads of q or k, and the rotary embedding after it.
#include "ops/norm.h"
#include "ops/rotary.h"

namespace fusedops::ops {
namespace {

Tensor norm_rotary(Tensor input, OptionalTensor weight, double eps, double weight_offset, Tensor cosines,
                   Tensor sines) {
  const Operand x("x", input);
  Operand cos("cos", cosines), sin("sin", sines);
  const Call call("_norm_rotary", x);
  call.require(x.rank() == 3 && cos.rank() == 3, "x and cos must be [samples, tokens, channels]");
  const Index pairs = cos.size(2);
  call.require(pairs > 0 && x.size(2) % (2 * pairs) == 0, "x does not hold whole heads of ", 2 * pairs, " channels");
  call.require_shape(sin, cos.sizes);
  const auto by_head = [&](const Tensor& y, Index heads) {
    return y.view({y.size(0), y.size(1), heads, y.size(2) / greater<Index>(heads, 1)},
                  {y.stride(0), y.stride(1), y.size(2) / greater<Index>(heads, 1) * y.stride(2), y.stride(2)});
  };
  const Index heads = x.size(2) / (2 * pairs);
  Rotation apart(by_head(x, heads), {}, by_head(cos, 1), by_head(sin, 1), /*interleaved=*/true);
  check_rotation(call, apart);

  const Shape table_shape = {x.size(0), x.size(1), pairs};
  const Sharing sharing = share_rows(call, cos, table_shape), of_sin = share_rows(call, sin, table_shape);
  const RowRotation joined = {call.rows(cos), call.rows(sin), sharing, unsigned(pairs)};
  NormOptions options = {eps, false, false, {}, 0.0, weight_offset};
  if (sharing.every == of_sin.every && sharing.count == of_sin.count) options.rotation = &joined;
  const Normed normed = run_norm(call, x, {}, {"weight", weight}, {}, options);
  if (normed.is_rotated) return normed.y;
  apart.q = {"y", by_head(normed.y, heads)};
  run_rotation(call, apart, apart.q, {});
  return normed.y;
}

void implement(Library library) { library.add<norm_rotary>("_norm_rotary"); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // Neighbouring channels are a pair, and the tables have an entry for each pair of a head.
  library.def(
      "_norm_rotary(Tensor x, Tensor? weight, float eps, float weight_offset, Tensor cos, Tensor sin) -> Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
