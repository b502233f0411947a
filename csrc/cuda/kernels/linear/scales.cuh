// Reading the scale of a row of 8-bit numbers.
#pragma once

#include "common/types.h"
#include "ptx/shared.cuh"

namespace fusedops {

// One scale, in fp32 or in the result's type. Nothing waits for its load until its value is taken.
class ArrivingScale {
 public:
  ArrivingScale() = default;

  FUSEDOPS_INLINE ArrivingScale(const Rows& scales, Index row)
      : bits_(scales.dtype == Dtype::kFloat32
                  ? static_cast<const u32*>(scales.data)[row * scales.stride]
                  : load_half_word(static_cast<const unsigned short*>(scales.data) + row * scales.stride)) {}

  FUSEDOPS_INLINE float value(const Rows& scales) const {
    if constexpr (Config::kType != Dtype::kFloat32) {
      if (scales.dtype != Dtype::kFloat32) return unpack<Config::kType>(bits_).x;
    }
    return __uint_as_float(bits_);
  }

 private:
  u32 bits_ = 0;
};

}  // namespace fusedops
