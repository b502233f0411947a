// Bias, activation, gate and residual in one pass, in place, after a product that the library made.
#pragma once

#include "common/linear.h"
#include "cpu/convert.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// x * Phi(x) from one exponential: the normal tail Phi(-a) is 2^p(a), with p a minimax fit that falls without bound.
// The fit is within 5e-8 of Phi, which is below fp32's rounding.
FUSEDOPS_INLINE Floats gelu(Floats x) {
  const Floats a = magnitude(x);
  Floats p = a * -2.30872865e-6f + 3.31825395e-5f;
  p = p * a - 1.57417366e-4f;
  p = p * a - 2.04249474e-4f;
  p = p * a + 7.14753428e-3f;
  p = p * a - 5.25507368e-2f;
  p = p * a - 0.459191918f;
  p = p * a - 1.15110683f;
  const Floats tail = exp2(p * a - 1.f);
  return x * (x > 0.f ? 1.f - tail : tail);
}

template <Activation kActivation>
FUSEDOPS_INLINE Floats activate(Floats x) {
  constexpr float kCubic = -kLog2E * kGeluTanhCubic, kLinear = -kLog2E * kGeluTanhLinear;
  if constexpr (kActivation == Activation::kRelu) return x < 0.f ? Floats{} : x;
  if constexpr (kActivation == Activation::kGelu) return gelu(x);
  if constexpr (kActivation == Activation::kGeluTanh) return x / (1.f + exp2(x * (x * x * kCubic + kLinear)));
  if constexpr (kActivation == Activation::kSilu) return x / (1.f + exp2(x * -kLog2E));
  if constexpr (kActivation == Activation::kGeluSigmoid) return x / (1.f + exp2(x * (-kLog2E * kGeluSigmoidSlope)));
  return x;
}

template <Activation kActivation>
void finish_rows(const EpilogueProblem& problem, Index begin, Index end) {
  alignas(Floats) float result[kPiece], buffers[3][kPiece];
  for (Index row = begin; row < end; ++row) {
    for (int column = 0; column < problem.columns; column += kPiece) {
      const int count = lesser(kPiece, problem.columns - column);
      const float* y = floats_of(result, problem.y, row, column, count);
      const float* bias = floats_of(buffers[0], problem.bias, 0, column, count);
      const float* up = floats_of(buffers[1], problem.up, row, column, count);
      const float* residual = floats_of(buffers[2], problem.residual, row, column, count);
      for (int i = 0; i < count; i += kLanes) {
        Floats values = activate<kActivation>(bias ? load(y + i) + load(bias + i) : load(y + i));
        if (up) values *= load(up + i);
        if (residual) values += load(residual + i);
        store(const_cast<float*>(y) + i, values);
      }
      if (y == result) narrow(problem.y.data, problem.y.dtype, row * problem.y.stride + column, result, count);
    }
  }
}

inline void epilogue(const EpilogueProblem& problem, Index begin, Index end) {
  switch (problem.activation) {
    case Activation::kNone:
      return finish_rows<Activation::kNone>(problem, begin, end);
    case Activation::kRelu:
      return finish_rows<Activation::kRelu>(problem, begin, end);
    case Activation::kGelu:
      return finish_rows<Activation::kGelu>(problem, begin, end);
    case Activation::kGeluTanh:
      return finish_rows<Activation::kGeluTanh>(problem, begin, end);
    case Activation::kSilu:
      return finish_rows<Activation::kSilu>(problem, begin, end);
    case Activation::kGeluSigmoid:
      return finish_rows<Activation::kGeluSigmoid>(problem, begin, end);
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
