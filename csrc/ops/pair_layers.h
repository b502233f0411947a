// bf16 layers on AMX.
#pragma once

#include "ops/layer.h"

namespace fusedops::ops {

// Whether it took the layers, and has filled the results.
bool try_pair_layers(const Call& call, Operand& x, std::vector<Layer>& layers, const std::vector<Tensor>& results);

}  // namespace fusedops::ops
