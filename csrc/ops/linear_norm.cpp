// A linear and the add and norm after it. The norm overwrites the product while that is still in the cache, and the
// host makes one call and one allocation fewer.
#include <utility>

#include "ops/layer.h"
#include "ops/norm.h"

namespace fusedops::ops {
namespace {

Normed project_and_normalise(const char* op, const Operand& x, const Tensor& weight, const OptionalTensor& bias,
                             const Tensor& residual, const OptionalTensor& gain, const OptionalTensor& shift,
                             const OptionalTensor& gate, NormOptions options) {
  const Call call(op, x);
  std::vector<Layer> layers = {{{"weight", weight}, {"bias", bias}, {}, {}, {"residual", residual}}};
  check_layers(call, x, layers, "none");
  const Operand added = std::exchange(layers[0].residual, {});
  const Operand product("the product", run_layers(call, x, std::move(layers))[0]);
  const Modulation modulation = {gate};
  options.modulation = &modulation;
  options.overwrites_x = true;
  return run_norm(call, product, added, {"gain", gain}, {"shift", shift}, options);
}

Tensor linear_norm(Tensor x, Tensor weight, OptionalTensor bias, Tensor residual, OptionalTensor gain,
                   OptionalTensor shift, double eps, bool centered, double gain_offset, OptionalTensor gate) {
  const NormOptions options = {eps, centered, false, {}, 0.0, gain_offset};
  return project_and_normalise("_linear_norm", {"x", x}, weight, bias, residual, gain, shift, gate, options).y;
}

std::tuple<Tensor, Tensor> linear_add_norm(Tensor x, Tensor weight, OptionalTensor bias, Tensor residual,
                                           OptionalTensor gain, OptionalTensor shift, double eps, bool centered,
                                           double gain_offset, OptionalTensor gate) {
  const NormOptions options = {eps, centered, true, {}, 0.0, gain_offset};
  return project_and_normalise("_linear_add_norm", {"x", x}, weight, bias, residual, gain, shift, gate, options).both();
}

void implement(Library library) {
  library.add<linear_norm>("_linear_norm");
  library.add<linear_add_norm>("_linear_add_norm");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // `_norm` and `_add_norm` of linear(x, weight, bias) and the residual. The results have x's type.
  library.def(
      "_linear_norm(Tensor x, Tensor weight, Tensor? bias, Tensor residual, Tensor? gain, Tensor? shift, float eps, "
      "bool centered, float gain_offset=0.0, Tensor? gate=None) -> Tensor");
  library.def(
      "_linear_add_norm(Tensor x, Tensor weight, Tensor? bias, Tensor residual, Tensor? gain, Tensor? shift, "
      "float eps, bool centered, float gain_offset=0.0, Tensor? gate=None) -> (Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
