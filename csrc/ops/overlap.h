// Whether tensors can safely be written in place. Where their strides leave it open, the answer is no.
#pragma once

#include "ops/operand.h"

namespace fusedops::ops {

bool overlaps_itself(const Operand& x);

// For two tensors of one type.
bool are_apart(const Operand& a, const Operand& b);

}  // namespace fusedops::ops
