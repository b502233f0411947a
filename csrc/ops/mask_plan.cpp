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

// `rows` is the plan's batch, heads and queries.
PlanTensors make_plan(const Call& call, const Operand& mask, const Shape& rows, MaskPlanProblem problem) {
  for (const int64_t size : mask.sizes) call.bounded(size, "an axis of the mask", kMaxTokens);
  problem.mask = mask.strided();
  problem.keys = int(mask.size(3));
  const PlanTensors tensors = {call.empty(bits_shape(rows, problem.keys), ScalarType::Int),
                               call.empty(blocks_shape(rows, problem.keys), ScalarType::Byte)};
  if (tensors.bits.sizes.elements() == 0) return tensors;

  problem.plan = describe(tensors);
  if (call.on_gpu()) {
    cuda::plan_mask(problem, call.stream());
  } else {
    const Index items = rows[0] * rows[1] * problem.plan.query_blocks();
    call.in_parallel(cpu::kernels().plan_mask, problem, items, rows.elements() * problem.keys / items);
  }
  return tensors;
}

void check_mask(const Call& call, const Operand& mask) {
  call.require(mask.type == ScalarType::Bool && mask.rank() == 4, "mask must be boolean, with four axes");
}

std::tuple<Tensor, Tensor> attention_plan(Tensor visible) {
  const Operand mask("mask", visible);
  const Call call("_attention_plan", mask, /*floating=*/false);
  check_mask(call, mask);
  const PlanTensors plan = PlanTensors::of_mask(call, mask);
  return {plan.bits, plan.blocks};
}

std::tuple<Tensor, Tensor> packed_attention_plan(Tensor visible, Tensor offsets, Tensor positions,
                                                 std::optional<int64_t> lowest, std::optional<int64_t> highest) {
  const Operand mask("mask", visible);
  const Packing packing = {{"offsets", offsets}, {"positions", positions}};
  const Call call("_packed_attention_plan", mask, /*floating=*/false);
  check_mask(call, mask);
  packing.check(call);
  call.require_shape(packing.offsets, {mask.size(0) + 1});
  call.require(mask.size(2) == 1 || mask.size(2) == mask.size(3), "mask must have one query, or as many as keys");
  MaskPlanProblem problem = {};
  problem.offsets = static_cast<const int*>(packing.offsets.data);
  problem.positions = static_cast<const Index*>(packing.positions.data);
  problem.packed_rows = call.bounded(packing.positions.size(0), "the number of rows", kMaxTokens);
  problem.lowest = clamped<Index>(lowest.value_or(-kMaxTokens), -kMaxTokens, kMaxTokens);
  problem.highest = clamped<Index>(highest.value_or(kMaxTokens), -kMaxTokens, kMaxTokens);
  const PlanTensors plan =
      make_plan(call, mask, {mask.size(0), mask.size(1), mask.size(lowest || highest ? 3 : 2)}, problem);
  return {plan.bits, plan.blocks};
}

void implement(Library library) {
  library.add<attention_plan>("_attention_plan");
  library.add<packed_attention_plan>("_packed_attention_plan");
}

}  // namespace

void Packing::check(const Call& call) const {
  for (const auto& [operand, type] : {std::pair{&offsets, ScalarType::Int}, {&positions, ScalarType::Long}}) {
    call.require_on_device(*operand);
    call.require(operand->type == type && operand->rank() == 1 && operand->last_axis_is_dense(), operand->name,
                 " must be a dense vector of ", type_name(type));
  }
}

PlanTensors PlanTensors::of_mask(const Call& call, const Operand& mask) {
  return make_plan(call, mask, mask.sizes.without_last(), {});
}

MaskPlan PlanTensors::checked(const Call& call, const Shape& scores) const {
  if (!bits && !blocks) return {};
  call.require_on_device(bits);
  call.require_on_device(blocks);
  const Index keys = scores[3];
  const bool fits =
      bits.type == ScalarType::Int && blocks.type == ScalarType::Byte && bits.rank() == 4 && bits.is_contiguous() &&
      blocks.is_contiguous() && bits.broadcasts_to(bits_shape(scores.without_last(), keys)) &&
      bits.sizes == bits_shape(bits.sizes.without_last(), keys) && blocks.sizes == blocks_shape(bits.sizes, keys);
  call.require(fits, "the mask plan was not made for scores of shape ", scores);
  return describe(*this);
}

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  // For the rewrite, which plans each mask once for all layers.
  library.def("_attention_plan(Tensor mask) -> (Tensor, Tensor)");

  // For skip_padding: the plan over packed rows, of the mask and of a band that counts positions.
  library.def(
      "_packed_attention_plan(Tensor mask, Tensor offsets, Tensor positions, SymInt? lowest_offset, "
      "SymInt? highest_offset) -> (Tensor, Tensor)");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
