// The activations and their derivatives.
#pragma once

#include "common/linear.h"
#include "cpu/simd.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// Phi(x) from one exponential: the normal tail Phi(-a) is 2^p(a), with p a minimax fit that falls without bound.
// The fit is within 5e-8 of Phi, which is below fp32's rounding.
FUSEDOPS_INLINE Floats normal_share(Floats x) {
  const Floats a = magnitude(x);
  Floats p = a * -2.30872865e-6f + 3.31825395e-5f;
  p = p * a - 1.57417366e-4f;
  p = p * a - 2.04249474e-4f;
  p = p * a + 7.14753428e-3f;
  p = p * a - 5.25507368e-2f;
  p = p * a - 0.459191918f;
  p = p * a - 1.15110683f;
  const Floats tail = exp2(p * a - 1.f);
  return x > 0.f ? 1.f - tail : tail;
}

// The other smooth activations are x * sigmoid(x * slope). This is that slope, times `unit`.
template <Activation kActivation>
FUSEDOPS_INLINE Floats sigmoid_slope(Floats x, float unit, float cubic = kGeluTanhCubic) {
  if constexpr (kActivation == Activation::kSilu) return splat(unit);
  if constexpr (kActivation == Activation::kGeluSigmoid) return splat(unit * kGeluSigmoidSlope);
  return x * x * (unit * cubic) + unit * kGeluTanhLinear;
}

template <Activation kActivation>
FUSEDOPS_INLINE Floats activate(Floats x) {
  if constexpr (kActivation == Activation::kNone) return x;
  if constexpr (kActivation == Activation::kRelu) return x < 0.f ? Floats{} : x;
  if constexpr (kActivation == Activation::kReluSquared) return x < 0.f ? Floats{} : x * x;
  if constexpr (kActivation == Activation::kGelu) return x * normal_share(x);
  return x / (1.f + exp2(x * sigmoid_slope<kActivation>(x, -kLog2E)));
}

// dy times the activation's derivative at x.
template <Activation kActivation>
FUSEDOPS_INLINE Floats through_activation(Floats dy, Floats x) {
  if constexpr (kActivation == Activation::kNone) return dy;
  if constexpr (kActivation == Activation::kRelu) return x <= 0.f ? Floats{} : dy;
  if constexpr (kActivation == Activation::kReluSquared) return x <= 0.f ? Floats{} : 2.f * x * dy;
  if constexpr (kActivation == Activation::kGelu) {
    return dy * (normal_share(x) + x * kNormalPeak * exp2(x * x * (-0.5f * kLog2E)));
  }
  // The sigmoid and one minus it, the smaller of which would lose its digits as a difference.
  const Floats decay = exp2(magnitude(x) * sigmoid_slope<kActivation>(x, -kLog2E));
  const Floats large = 1.f / (1.f + decay), small = decay * large;
  return dy * ((x > 0.f ? large : small) + large * small * x * sigmoid_slope<kActivation>(x, 1.f, 3 * kGeluTanhCubic));
}

template <Activation kValue>
struct KnownActivation {
  static constexpr Activation kActivation = kValue;
};

// Calls run(KnownActivation<activation>{}).
template <class Run, int kIndex = 0>
void with_activation(Activation activation, Run run) {
  if (int(activation) == kIndex) return run(KnownActivation<Activation(kIndex)>{});
  if constexpr (Activation(kIndex) != Activation::kReluSquared) with_activation<Run, kIndex + 1>(activation, run);
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
