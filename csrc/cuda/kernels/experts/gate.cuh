// The gate between an expert's two products. A NaN passes its clamps.
#pragma once

#include "common/experts.h"
#include "linear/activation.cuh"

namespace fusedops {

// Whether a tile holds gate columns in its first half, and the same columns of `up` in its second.
constexpr bool kInHalves = Config::kHasUp && !Config::kInterleaved;

FUSEDOPS_INLINE float limited_gate(const Gate& gate, float x) {
  return Config::kLimits && x > gate.limit ? gate.limit : x;
}

FUSEDOPS_INLINE float up_factor(const Gate& gate, float up) {
  if constexpr (!Config::kHasUp) return 1.f;
  if constexpr (!Config::kLimits) return up;
  return (up > gate.limit ? gate.limit : up < -gate.limit ? -gate.limit : up) + gate.up_offset;
}

FUSEDOPS_INLINE float through_gate(const Gate& gate, float x, float up) {
  return activate<Config::kActivation, Config::kType>(limited_gate(gate, x)) * up_factor(gate, up);
}

}  // namespace fusedops
