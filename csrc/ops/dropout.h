// An op's dropout arguments.
#pragma once

#include "common/dropout.h"
#include "ops/call.h"

namespace fusedops::ops {

// `seed` is one int64. If it is absent, as for a public op, it is drawn from torch's generator and left there.
Dropout dropout_of(const Call& call, double probability, Operand& seed);

}  // namespace fusedops::ops
