// Linear layers on a few rows of fp32, on the CPU.
#pragma once

#include "ops/layer.h"

namespace fusedops::ops {

// Takes what `fill_results` does. Does nothing, and says so, unless the short product suits every layer.
bool try_short_layers(const Call& call, Operand& x, std::vector<Layer>& layers, const std::vector<Tensor>& results);

}  // namespace fusedops::ops
