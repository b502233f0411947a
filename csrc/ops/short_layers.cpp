// A thread takes some columns from their products to their epilogue. So the threads meet once, however many siblings
// there are, and no core reads what another has just written.
#include "ops/short_layers.h"

#include "cpu/kernels.h"

namespace fusedops::ops {
namespace {

struct ShortLayer {
  cpu::ShortProduct product, up_product;
  Rows up_bias;
  EpilogueProblem after;

  Index tiles() const { return ceil_div(after.columns, cpu::kShortColumns); }

  void fill(int begin, int end) const {
    const cpu::Kernels& kernels = cpu::kernels();
    const auto finish = [&](EpilogueProblem pass) {
      for (Rows* rows : {&pass.y, &pass.bias, &pass.up, &pass.residual, &pass.before}) skip(*rows, begin);
      pass.rows = after.rows, pass.columns = end - begin;
      if (pass.has_work()) kernels.epilogue(pass, 0, pass.rows);
    };

    kernels.short_product(product, begin, end);
    if (after.up.dtype != Dtype::kNone) {
      kernels.short_product(up_product, begin, end);
      finish({after.up, up_bias});
    }
    EpilogueProblem last = after;
    if (after.keeps()) finish({after.before, std::exchange(last.bias, {})});
    finish(last);
  }
};

bool suits(const Call& call, const Operand& x, const std::vector<Layer>& layers) {
  const Index rows = x.sizes.without_last().elements();
  const auto is_dense = [](const Layer& layer) {
    if (layer.scale || layer.up_scale || !layer.terms.empty()) return false;
    return layer.weight.last_axis_is_dense() && (!layer.up_weight || layer.up_weight.last_axis_is_dense());
  };
  return !call.on_gpu() && x.dtype == Dtype::kFloat32 && rows >= cpu::kMinShortRows && rows <= cpu::kMaxShortRows &&
         x.size(-1) > 0 && std::all_of(layers.begin(), layers.end(), is_dense);
}

}  // namespace

bool try_short_layers(const Call& call, Operand& x, std::vector<Layer>& layers, const std::vector<Tensor>& results) {
  if (!suits(call, x, layers)) return false;
  const int depth = int(x.size(-1));
  ShortLayer parts[kMaxSiblings] = {};
  Index tiles = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    Layer& layer = layers[i];
    if (layer.up_weight && !layer.up) layer.up = call.empty(results[i].sizes, x.type);
    const EpilogueProblem after = epilogue_of(call, layer, {"y", results[i]});
    const int rows = int(after.rows);
    parts[i] = {{call.rows(x), call.rows(layer.weight), after.keeps() ? after.before : after.y, rows, depth},
                {call.rows(x), call.rows(layer.up_weight), after.up, rows, depth},
                call.rows(layer.up_bias),
                after};
    tiles += parts[i].tiles();
  }
  call.in_parallel(tiles, Index(depth) * cpu::kShortColumns, [&](Index begin, Index end) {
    for (const ShortLayer& part : parts) {
      const auto column = [&](Index tile) { return clamped<Index>(tile * cpu::kShortColumns, 0, part.after.columns); };
      if (column(begin) < column(end)) part.fill(column(begin), column(end));
      begin -= part.tiles(), end -= part.tiles();
    }
  });
  return true;
}

}  // namespace fusedops::ops
