// Element types and their conversions.
#pragma once

#include "common/types.h"

namespace fusedops {

using u32 = unsigned;
using u64 = unsigned long long;

// The card whose instructions may be used, as 10 * major + minor. FUSEDOPS_ARCH can set it below the real one.
constexpr int kArch = Config::kArch;

template <Dtype kType>
struct Storage {
  using Type = unsigned short;
};
template <>
struct Storage<Dtype::kFloat32> {
  using Type = float;
};
template <Dtype kType>
using Element = typename Storage<kType>::Type;

template <Dtype kType>
FUSEDOPS_INLINE float to_float(Element<kType> value) {
  if constexpr (kType == Dtype::kFloat32) {
    return value;
  } else if constexpr (kType == Dtype::kBFloat16) {
    return __uint_as_float(u32(value) << 16);
  } else {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  }
}

template <Dtype kType>
FUSEDOPS_INLINE Element<kType> from_float(float value) {
  if constexpr (kType == Dtype::kFloat32) {
    return value;
  } else {
    unsigned short narrow;
    if constexpr (kType == Dtype::kFloat16) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
    } else if constexpr (kArch >= 80) {
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(value));
    } else {
      constexpr u32 kQuietNan = 0x7fc0;
      const u32 bits = __float_as_uint(value);
      narrow = value != value ? kQuietNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return narrow;
  }
}

// Two 16-bit elements in one register, the first in the low half.
template <Dtype kType>
FUSEDOPS_INLINE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (kArch < 80) {
    pair = from_float<kType>(first) | u32(from_float<kType>(second)) << 16;
  } else if constexpr (kType == Dtype::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <Dtype kType>
FUSEDOPS_INLINE float2 unpack(u32 pair) {
  if constexpr (kType == Dtype::kBFloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return {to_float<kType>(pair & 0xffff), to_float<kType>(pair >> 16)};
  }
}

// A packed pair times two floats, from Hopper on. In fp16 a factor could overflow where the product does not.
template <Dtype kType>
FUSEDOPS_INLINE u32 multiply_pair(u32 pair, float first, float second) {
  if constexpr (kType == Dtype::kFloat16)
    return pack<kType>(unpack<kType>(pair).x * first, unpack<kType>(pair).y * second);
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(pack<kType>(first, second)));
  return pair;
}

}  // namespace fusedops
