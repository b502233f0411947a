// A MaskPlan as the two tensors that carry it from op to op.
#pragma once

#include "common/mask_plan.h"
#include "ops/call.h"

namespace fusedops::ops {

// The rows kept from a padded batch: where each sample's begin, and each one's position within its sample.
struct Packing {
  Operand offsets, positions;

  void check(const Call& call) const;
};

struct PlanTensors {
  Operand bits, blocks;

  // `mask` is boolean, [batch, heads, queries, keys].
  static PlanTensors of_mask(const Call& call, const Operand& mask);

  // Checks that the plan serves scores of this shape. Absent tensors give a plan whose `bits` is null.
  MaskPlan checked(const Call& call, const Shape& scores) const;
};

}  // namespace fusedops::ops
