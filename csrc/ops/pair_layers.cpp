#include "ops/pair_layers.h"

#include <algorithm>
#include <memory>

#include "cpu/kernels.h"

namespace fusedops::ops {
namespace {

bool suits(const Call& call, const Operand& x, const std::vector<Layer>& layers) {
  const auto is_whole = [](const Operand& weight) {
    return !weight || (weight.dtype == Dtype::kBFloat16 && weight.stride(1) == 1 && weight.sizes.elements() > 0 &&
                       weight.size(0) % cpu::kPairBlock == 0 && weight.size(1) % cpu::kPairBlock == 0);
  };
  const auto is_plain = [&](const Layer& layer) {
    return is_whole(layer.weight) && is_whole(layer.up_weight) && !layer.up_bias && !layer.before &&
           layer.terms.empty();
  };
  return !call.on_gpu() && cpu::kernels().pair_product != nullptr &&
         x.sizes.without_last().elements() >= cpu::kPairBlock && std::all_of(layers.begin(), layers.end(), is_plain);
}

}  // namespace

bool try_pair_layers(const Call& call, Operand& x, std::vector<Layer>& layers, const std::vector<Tensor>& results) {
  if (!suits(call, x, layers)) return false;
  cpu::PairProduct problem = {};
  LinearGroup& group = problem.group;
  for (Layer& layer : layers) {
    const EpilogueProblem after = epilogue_of(call, layer, {"y", results[group.count]});
    group.parts[group.count++] = {call.rows(x), call.rows(layer.weight), call.rows(layer.up_weight),
                                  false,        int(x.size(-1)),         after};
  }
  constexpr Index kWorthAThread = 1 << 20;  // multiplications
  uint32_t threads = 1;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
  problem.workers = clamped<Index>(problem.rows() * group.tiles(1) * x.size(-1) / kWorthAThread, 1, threads);
  std::vector<cpu::PairProduct::Progress> progress(problem.workers);
  problem.progress = progress.data();
  call.in_parallel(problem.workers, kWorthAThread, [&](Index worker, Index) {
    const std::unique_ptr<cpu::ScratchLine[]> scratch(new cpu::ScratchLine[problem.scratch_lines()]);
    cpu::kernels().pair_product(problem, worker, scratch.get());
  });
  return true;
}

}  // namespace fusedops::ops
