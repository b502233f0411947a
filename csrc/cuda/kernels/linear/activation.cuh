// The activations. Each gives for NaN and the infinities what PyTorch's does.
#pragma once

#include "common/linear.h"
#include "ptx/math.cuh"

namespace fusedops {

// Phi(x) from one exponential: the normal tail Phi(-a) is 2^p(a), with p a minimax fit that falls without bound.
// x * Phi(x) is then within 5e-6 of exact GELU, and within 3e-5 of it relatively down to x = -3: for 16-bit results
// only.
FUSEDOPS_INLINE float fast_normal_share(float x) {
  const float a = fabsf(x);
  float p = -4.17115196e-4f;
  p = fmaf(p, a, 6.69441093e-3f);
  p = fmaf(p, a, -5.0939057e-2f);
  p = fmaf(p, a, -0.460707307f);
  p = fmaf(p, a, -1.15069246f);
  const float tail = fast_exp2(fmaf(p, a, -1.f));
  return x > 0.f ? 1.f - tail : tail;
}

template <Dtype kType>
FUSEDOPS_INLINE float normal_share(float x) {
  constexpr float kInverseSqrt2 = 0.7071067811865476f;
  return kType == Dtype::kFloat32 ? 0.5f * (1.f + erff(x * kInverseSqrt2)) : fast_normal_share(x);
}

// The other smooth activations are x * sigmoid(x * slope). This is that slope, times `unit`.
template <Activation kActivation>
FUSEDOPS_INLINE float sigmoid_slope(float x, float unit, float cubic = kGeluTanhCubic) {
  if constexpr (kActivation == Activation::kSilu) return unit;
  if constexpr (kActivation == Activation::kGeluSigmoid) return unit * kGeluSigmoidSlope;
  return fmaf(x * x, unit * cubic, unit * kGeluTanhLinear);
}

template <Activation kActivation, Dtype kType>
FUSEDOPS_INLINE float activate(float x) {
  constexpr bool kWide = kType == Dtype::kFloat32;
  if constexpr (kActivation == Activation::kNone) {
    return x;
  } else if constexpr (kActivation == Activation::kRelu) {
    return x < 0.f ? 0.f : x;
  } else if constexpr (kActivation == Activation::kReluSquared) {
    return x < 0.f ? 0.f : x * x;
  } else if constexpr (kActivation == Activation::kGelu) {
    return x * normal_share<kType>(x);
  } else {
    const float exponent = x * sigmoid_slope<kActivation>(x, kWide ? -1.f : -kLog2E);
    return kWide ? x / (1.f + expf(exponent)) : x * fast_reciprocal(1.f + fast_exp2(exponent));
  }
}

// From the sigmoid and one minus it, the smaller of which would lose its digits as a difference.
template <Activation kActivation, Dtype kType>
struct Sigmoid {
  FUSEDOPS_INLINE explicit Sigmoid(float x) {
    constexpr bool kWide = kType == Dtype::kFloat32;
    const float exponent = fabsf(x) * sigmoid_slope<kActivation>(x, kWide ? -1.f : -kLog2E);
    const float decay = kWide ? expf(exponent) : fast_exp2(exponent);
    const float large = kWide ? 1.f / (1.f + decay) : fast_reciprocal(1.f + decay), small = decay * large;
    value = x > 0.f ? large : small;
    derivative = large * small;
  }

  float value, derivative;
};

// dy times the activation's derivative at x.
template <Activation kActivation, Dtype kType>
FUSEDOPS_INLINE float through_activation(float dy, float x) {
  constexpr bool kWide = kType == Dtype::kFloat32;
  if constexpr (kActivation == Activation::kNone) {
    return dy;
  } else if constexpr (kActivation == Activation::kRelu) {
    return x <= 0.f ? 0.f : dy;
  } else if constexpr (kActivation == Activation::kReluSquared) {
    return x <= 0.f ? 0.f : 2.f * x * dy;
  } else if constexpr (kActivation == Activation::kGelu) {
    const float bell = kWide ? expf(-0.5f * x * x) : fast_exp2(-0.5f * kLog2E * x * x);
    return dy * fmaf(x * kNormalPeak, bell, normal_share<kType>(x));
  } else {
    const Sigmoid<kActivation, kType> sigmoid(x);
    return dy * fmaf(sigmoid.derivative * x, sigmoid_slope<kActivation>(x, 1.f, 3 * kGeluTanhCubic), sigmoid.value);
  }
}

}  // namespace fusedops
