// Plain matrix products, which stay with torch's own libraries: cuBLAS, or the CPU's BLAS.
#pragma once

#include "ops/call.h"

namespace fusedops::ops {

// out = alpha * a @ b + beta * c, for matrices or for batches of them. `c` may be absent, broadcast, or `out` itself.
void library_product(const Call& call, const Operand& out, const Operand& a, const Operand& b, const Operand& c = {},
                     double alpha = 1.0, double beta = 1.0);

}  // namespace fusedops::ops
