// Bias, activation, gate and residual in one pass after a product that the library made, and their backward.
#pragma once

#include "cpu/activation.h"
#include "cpu/sums.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

template <Activation kActivation>
void finish_rows(const EpilogueProblem& problem, Index begin, Index end) {
  alignas(Floats) float result[kPiece], buffers[3][kPiece];
  for (Index row = begin; row < end; ++row) {
    for (int column = 0; column < problem.columns; column += kPiece) {
      const int count = lesser(kPiece, problem.columns - column);
      const float* y = floats_of(result, problem.keeps() ? problem.before : problem.y, row, column, count);
      float* out = problem.keeps() ? result : const_cast<float*>(y);
      const float* bias = floats_of(buffers[0], problem.bias, 0, column, count);
      const float* up = floats_of(buffers[1], problem.up, row, column, count);
      const float* residual = floats_of(buffers[2], problem.residual, row, column, count);
      for (int i = 0; i < count; i += kLanes) {
        Floats values = activate<kActivation>(bias ? load(y + i) + load(bias + i) : load(y + i));
        if (up) values *= load(up + i);
        if (residual) values += load(residual + i);
        store(out + i, values);
      }
      if (out == result) store_floats(problem.y, row, column, result, count);
    }
  }
}

inline void epilogue(const EpilogueProblem& problem, Index begin, Index end) {
  with_activation(problem.activation, [&](auto known) { finish_rows<known.kActivation>(problem, begin, end); });
}

template <Activation kActivation>
void differentiate_row(const ActivationGradients& problem, Index row, Index worker) {
  alignas(Floats) float d_before[kPiece], d_up[kPiece], buffer[kPiece];
  for (int column = 0; column < problem.sums.columns; column += kPiece) {
    const int count = lesser(kPiece, problem.sums.columns - column);
    const float* dy = floats_of(buffer, problem.dy, row, column, count);
    const float* before = floats_of(d_before, problem.before, row, column, count);
    const float* up = floats_of(d_up, problem.up, row, column, count);
    for (int i = 0; i < count; i += kLanes) {
      const Floats x = load(before + i), outer = load(dy + i);
      store(d_before + i, through_activation<kActivation>(up ? outer * load(up + i) : outer, x));
      if (up) store(d_up + i, outer * activate<kActivation>(x));
    }
    store_floats(problem.d_before, row, column, d_before, count);
    store_floats(problem.d_up, row, column, d_up, count);
    add_to_partial(problem.sums, 0, worker, column, d_before, count);
    add_to_partial(problem.sums, 1, worker, column, d_up, count);
  }
}

inline void activation_backward(const ActivationGradients& problem, Index begin, Index end) {
  with_activation(problem.activation, [&](auto known) {
    for (Index worker = begin; worker < end; ++worker) {
      for (Index row = worker; row < problem.rows; row += problem.sums.workers) {
        differentiate_row<known.kActivation>(problem, row, worker);
      }
    }
  });
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
