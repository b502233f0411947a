#include "ops/mask_plan.h"

#include "cpu/kernels.h"
#include "cuda/launch/launch.h"

namespace fusedops::ops {
namespace {

Index key_blocks(Index keys) { return ceil_div<Index>(keys, MaskPlan::kBlockKeys); }

Shape bits_shape(const Shape& rows, Index keys) { return rows.followed_by({key_blocks(keys) * MaskPlan::kBlockWords}); }

// Flat and counted in bytes, so that the size is never 1, on which torch.compile would specialise.
Shape blocks_shape(const Shape& rows, Index keys) {
  return {rows[0] * rows[1] * ceil_div<Index>(rows[2], MaskPlan::kBlockQueries) * key_blocks(keys) *
          Index(sizeof(MaskPlan::Flags))};
}

MaskPlan describe(const PlanTensors& plan) {
  return {static_cast<unsigned*>(plan.bits.data),
          static_cast<MaskPlan::Flags*>(plan.blocks.data),
          int(plan.bits.size(0)),
          int(plan.bits.size(1)),
          int(plan.bits.size(2)),
          int(plan.bits.size(3) / MaskPlan::kBlockWords)};
}

std::tuple<Tensor, Tensor> attention_plan(Tensor visible) {
  const Operand mask("mask", visible);
  const Call call("_attention_plan", mask, /*floating=*/false);
  call.require(mask.type == ScalarType::Bool && mask.rank() == 4, "mask must be boolean, with four axes");
  const PlanTensors plan = PlanTensors::of_mask(call, mask);
  return {*plan.bits.tensor, *plan.blocks.tensor};
}

void implement(Library& library) { library.impl("_attention_plan", TORCH_BOX(&attention_plan)); }

}  // namespace

PlanTensors PlanTensors::of_mask(const Call& call, const Operand& mask) {
  for (const int64_t size : mask.sizes) call.bounded(size, "an axis of the mask", kMaxTokens);
  const Shape rows = mask.sizes.without_last();
  const int keys = int(mask.size(3));
  const PlanTensors tensors = {call.empty(bits_shape(rows, keys), ScalarType::Int),
                               call.empty(blocks_shape(rows, keys), ScalarType::Byte)};
  if (mask.sizes.elements() == 0) return tensors;

  const MaskPlanProblem problem = {mask.strided(), keys, describe(tensors)};
  if (call.on_gpu()) {
    cuda::plan_mask(problem, call.stream());
  } else {
    const Index items = rows[0] * rows[1] * problem.plan.query_blocks();
    call.in_parallel(cpu::kernels().plan_mask, problem, items, mask.sizes.elements() / items);
  }
  return tensors;
}

MaskPlan PlanTensors::checked(const Call& call, const Shape& scores) const {
  if (!bits && !blocks) return {};
  call.require_on_device(bits);
  call.require_on_device(blocks);
  const Index keys = scores[3];
  const bool fits = bits.type == ScalarType::Int && blocks.type == ScalarType::Byte && bits.rank() == 4 &&
                    bits.tensor->is_contiguous() && blocks.tensor->is_contiguous() &&
                    bits.broadcasts_to(bits_shape(scores.without_last(), keys)) &&
                    bits.sizes == bits_shape(bits.sizes.without_last(), keys) &&
                    blocks.sizes == blocks_shape(bits.sizes, keys);
  call.require(fits, "the mask plan was not made for scores of shape ", scores);
  return describe(*this);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // For the rewrite, which plans each mask once for all layers.
  library.def("_attention_plan(Tensor mask) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { implement(library); }

}  // namespace fusedops::ops
