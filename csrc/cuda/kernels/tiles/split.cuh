// fp32 products on mma.sync.
#pragma once

#include "ptx/mma.cuh"

namespace fusedops {

// An fp32 operand as the sum of two TF32 ones.
template <int kCount>
struct Split {
  u32 high[kCount], low[kCount];

  FUSEDOPS_INLINE void set(int i, float value) {
    constexpr u32 kTf32Bits = 0xffffe000u, kHalfStep = 0x1000;
    high[i] = (__float_as_uint(value) + kHalfStep) & kTf32Bits;  // a NaN may wrap around here, but lives on in `low`
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }
};

// A product at fp32 accuracy from three TF32 ones. A sum of very few terms is more accurate than that in fp32, since it
// is rounded less often. With `kRefined`, two more products keep up with it.
template <bool kRefined = false>
struct SplitSum {
  float large[4] = {}, small[4] = {};

  // Tensor cores truncate as they accumulate, so each large term is formed alone and added with rounding.
  FUSEDOPS_INLINE void add(const Split<4>& a, const u32* b_high, const u32* b_low) {
    float term[4] = {};
    mma<Dtype::kFloat32>(term, a.high, b_high[0], b_high[1]);
    mma<Dtype::kFloat32>(small, a.low, b_high[0], b_high[1]);
    mma<Dtype::kFloat32>(small, a.high, b_low[0], b_low[1]);
    if constexpr (kRefined) {
      mma<Dtype::kFloat32>(small, a.low, b_low[0], b_low[1]);
      float truncated[4] = {-term[0], -term[1], -term[2], -term[3]};
      mma<Dtype::kFloat32>(truncated, a.high, b_high[0], b_high[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) small[i] += truncated[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) large[i] += term[i];
  }

  // An infinite operand makes the small terms NaN, while the large one alone is right.
  FUSEDOPS_INLINE float operator[](int i) const { return isfinite(large[i]) ? large[i] + small[i] : large[i]; }
};

FUSEDOPS_INLINE Split<4> split(const u32 (&bits)[4]) {
  Split<4> parts;
#pragma unroll
  for (int i = 0; i < 4; ++i) parts.set(i, __uint_as_float(bits[i]));
  return parts;
}

}  // namespace fusedops
