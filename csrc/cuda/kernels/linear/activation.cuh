// The activations. Each gives for NaN and the infinities what PyTorch's does.
#pragma once

#include "common/linear.h"
#include "ptx/math.cuh"

namespace fusedops {

// x * Phi(x) from one exponential: the normal tail Phi(-a) is 2^p(a), with p a minimax fit that falls without bound.
// The result is within 5e-6 of exact GELU, and within 3e-5 of it relatively down to x = -3: for 16-bit results only.
FUSEDOPS_INLINE float fast_gelu(float x) {
  const float a = fabsf(x);
  float p = -4.17115196e-4f;
  p = fmaf(p, a, 6.69441093e-3f);
  p = fmaf(p, a, -5.0939057e-2f);
  p = fmaf(p, a, -0.460707307f);
  p = fmaf(p, a, -1.15069246f);
  const float tail = fast_exp2(fmaf(p, a, -1.f));
  return x * (x > 0.f ? 1.f - tail : tail);
}

template <Activation kActivation, Dtype kType>
FUSEDOPS_INLINE float activate(float x) {
  constexpr bool kWide = kType == Dtype::kFloat32;
  if constexpr (kActivation == Activation::kNone) {
    return x;
  } else if constexpr (kActivation == Activation::kRelu) {
    return x < 0.f ? 0.f : x;
  } else if constexpr (kActivation == Activation::kGelu) {
    constexpr float kInverseSqrt2 = 0.7071067811865476f;
    return kWide ? 0.5f * x * (1.f + erff(x * kInverseSqrt2)) : fast_gelu(x);
  } else {
    // x * sigmoid(x * slope), with the exponential's change of base folded into the slope.
    constexpr float kUnit = kWide ? -1.f : -kLog2E;
    const float slope = kActivation == Activation::kSilu ? kUnit
                        : kActivation == Activation::kGeluSigmoid
                            ? kUnit * kGeluSigmoidSlope
                            : fmaf(x * x, kUnit * kGeluTanhCubic, kUnit * kGeluTanhLinear);
    return kWide ? x / (1.f + expf(x * slope)) : x * fast_reciprocal(1.f + fast_exp2(x * slope));
  }
}

}  // namespace fusedops
