// The special-function unit, and exchanges within a warp.
#pragma once

#include "launch_params.h"
#include "ptx/convert.cuh"

namespace fusedops {

constexpr u32 kAllLanes = 0xffffffffu;

FUSEDOPS_INLINE float negative_infinity() { return __uint_as_float(0xff800000u); }

FUSEDOPS_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FUSEDOPS_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Relative error 2^-11: for 16-bit results only.
FUSEDOPS_INLINE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The low half is all ones if `bit`, which is even, is set. The high half is, if the next bit is.
FUSEDOPS_INLINE u32 spread_two_bits(u32 bits, int bit) {
  constexpr u32 kSignsOfFirstBytes = 0xcc88;
  u32 mask;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(mask)
      : "r"(bits << (7 - bit % 8)), "r"(bits << (6 - bit % 8)), "r"(kSignsOfFirstBytes + bit / 8 * 0x1111));
  return mask;
}

FUSEDOPS_INLINE int lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that every lane holds the same value, which lets it use uniform registers and branches.
FUSEDOPS_INLINE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Over each aligned run of kLanes lanes; every lane gets the result.
template <int kLanes, class Number>
FUSEDOPS_INLINE Number lane_sum(Number value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kLanes>
FUSEDOPS_INLINE float lane_max(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

}  // namespace fusedops
