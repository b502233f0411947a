// Vectors of the build's own width, on the compiler's vector extensions.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <utility>

#include "common/types.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int Ints __attribute__((vector_size(4 * kLanes)));
typedef unsigned Words __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

FUSEDOPS_INLINE Floats splat(float value) { return value - Floats{}; }

FUSEDOPS_INLINE Floats load(const float* source) {
  Floats values;
  __builtin_memcpy(&values, source, sizeof(values));
  return values;
}

FUSEDOPS_INLINE void store(float* destination, Floats values) {
  __builtin_memcpy(destination, &values, sizeof(values));
}

FUSEDOPS_INLINE Ints lane_numbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// `scale` in each lane whose bit is set, and zero in the others.
FUSEDOPS_INLINE Floats kept_scales(unsigned bits, float scale) {
  return ((Words{} + bits) >> Words(lane_numbers()) & 1) != 0 ? splat(scale) : Floats{};
}

FUSEDOPS_INLINE float sum_of(Floats values) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) values[lane] += values[lane + half];
  }
  return values[0];
}

// Lanes from a and b by turns, from lane kFirst of each on.
template <int kFirst, int... kLane>
FUSEDOPS_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return Floats{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

FUSEDOPS_INLINE void transpose(Floats (&square)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kEach;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats mixed[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], kEach);
      mixed[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], kEach);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

FUSEDOPS_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffffu); }

// For x within a half of zero.
FUSEDOPS_INLINE Floats small_exp2(Floats x) {
  Floats power = x * 1.53707155e-4f + 1.33998578e-3f;
  power = power * x + 9.61837328e-3f;
  power = power * x + 5.55032901e-2f;
  power = power * x + 0.240226485f;
  power = power * x + 0.693147206f;
  return power * x + 1.f;
}

// 2^x to within an ulp. NaN passes through. Results below 2^-126 may become zero, and those from 2^127.5 on infinity.
FUSEDOPS_INLINE Floats exp2(Floats x) {
#ifdef __AVX512F__
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);  // zero for an infinity
  const __mmask16 normal = _mm512_cmp_ps_mask(x, splat(-126.f), _CMP_NLT_UQ);  // subnormal results are slow
  return _mm512_maskz_scalef_ps(normal, small_exp2(fraction), x - fraction);
#else
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr int kBias = 127, kMantissaBits = 23;
  x = x < -127.f ? splat(-127.f) : x;
  x = x > 128.f ? splat(128.f) : x;
  const Floats shifted = x + kRounder;
  return small_exp2(x - (shifted - kRounder)) * Floats((Words(shifted) + kBias) << kMantissaBits);
#endif
}

// Near zero the exponential form cancels, so a series takes over there.
FUSEDOPS_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  Floats series = square * (-1382.f / 155925) + 62.f / 2835;
  series = series * square - 17.f / 315;
  series = series * square + 2.f / 15;
  series = series * square - 1.f / 3;
  const Floats decay = exp2(magnitude(x) * (-2.f * kLog2E)), far = (1.f - decay) / (1.f + decay);
  return square < 0.125f ? x + x * square * series : x < 0.f ? -far : far;
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
