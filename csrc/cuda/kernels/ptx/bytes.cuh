// Conversions from and to the 8-bit types.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

// a * b + c, for pairs of a 16-bit type. Turing has this for fp16 only.
template <Dtype kType>
FUSEDOPS_INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  if constexpr (kType == Dtype::kFloat16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Two adjacent bytes of a word, from byte `first` on, as a pair of a 16-bit type. That is exact, and a few integer
// instructions do it several times as fast as conversions would.
template <Dtype kType, Dtype kStored>
FUSEDOPS_INLINE u32 widen_pair(u32 word, int first = 0) {
  constexpr bool kHalf = kType == Dtype::kFloat16;
  constexpr u32 kBoth = 0x10001;
  const auto spread = [&](u32 other, u32 bytes) {
    u32 pair;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(word), "r"(other), "r"(bytes));
    return pair;
  };
  if constexpr (kStored == Dtype::kInt8) {
    // A number is its low 7 bits less its top bit. Each of those becomes the mantissa of a power of two, which cancels.
    constexpr u32 kUnderOtherByte = 0x4140, kMinusOne = kBoth * (kHalf ? 0xbc00 : 0xbf80);
    const u32 pair = spread(kHalf ? 0x64 : 0x43, kUnderOtherByte + first * 0x0101);
    return fma_pairs<kType>(pair & kBoth * 0xff80, kMinusOne, pair & kBoth * 0xff7f);
  } else {
    constexpr u32 kSignExtended = 0x9180;
    const u32 pair = spread(0, kSignExtended + first * 0x1111);
    // The fields move to their places, and a product corrects the exponent's bias.
    constexpr u32 kMinusZero = kBoth * 0x8000, kRebias = kBoth * (kHalf ? 0x5c00 : 0x7b80);
    const u32 values =
        fma_pairs<kType>(kHalf ? pair << 7 & kBoth * 0xbf80 : pair << 4 & kBoth * 0x87f0, kRebias, kMinusZero);
    // NaN has now become 480, the only value that this factor takes to infinity.
    constexpr u32 kOverflowsNan = kBoth * (kHalf ? 0x5860 : 0x7b10);
    return fma_pairs<kType>(fma_pairs<kType>(values, kOverflowsNan, kMinusZero), 0, values);
  }
}

// Four values in FP8, from Ada on. They saturate, and NaN stays.
FUSEDOPS_INLINE u32 pack_float8(const float* values) {
  u32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}

}  // namespace fusedops
