// Cross entropy of rows of logits, and its gradient in their place.
#pragma once

#include "common/loss.h"
#include "cpu/convert.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

inline void loss_of_row(const LossProblem& problem, Index row) {
  alignas(Floats) float buffer[kPiece];
  // Calls visit(values, column, count) for each piece, with -inf past the last class.
  const auto each_piece = [&](auto visit) {
    for (int column = 0; column < problem.classes; column += kPiece) {
      const int count = lesser(kPiece, problem.classes - column);
      const float* values = floats_of(buffer, problem.logits, row, column, count);
      for (int i = 0; problem.is_squeezed() && i < count; i += kLanes) {
        const Floats scaled = load(values + i) * problem.scale;
        store(buffer + i, problem.softcap == 0.f ? scaled : tanh(scaled / problem.softcap) * problem.softcap);
      }
      if (problem.is_squeezed()) values = buffer;
      for (int i = count; i % kLanes != 0; ++i) buffer[i] = -kInfinity;
      visit(values, column, count);
    }
  };
  const Index target = problem.targets[row];
  const bool ignored = target == problem.ignored;

  Floats lanes = splat(-kInfinity);
  float largest = -kInfinity, chosen = __builtin_nanf("");
  each_piece([&](const float* values, int column, int count) {
    for (int i = 0; i < count; i += kLanes) lanes = load(values + i) > lanes ? load(values + i) : lanes;
    if (target >= column && target < column + count) chosen = values[target - column];
  });
  for (int i = 0; i < kLanes; ++i) largest = greater(largest, lanes[i]);
  double sum = 0.0;
  each_piece([&](const float* values, int, int count) {
    Floats own = {};
    for (int i = 0; i < count; i += kLanes) own += exp2((load(values + i) - largest) * kLog2E);
    sum += sum_of(own);
  });
  problem.store(row, largest, __builtin_log(sum), chosen);

  if (problem.weights == nullptr) return;
  const float weight = problem.weights[row], share = chosen == chosen ? weight / sum : chosen;
  each_piece([&](const float* values, int column, int count) {
    for (int i = 0; i < count; i += kLanes) {
      const Floats logits = load(values + i);
      store(buffer + i, ignored ? Floats{} : exp2((logits - largest) * kLog2E) * share * problem.slope_at(logits));
    }
    if (!ignored && target >= column && target < column + count)
      buffer[target - column] -= weight * problem.slope_at(chosen);
    store_floats(problem.logits, row, column, buffer, count);
  });
}

inline void loss(const LossProblem& problem, Index begin, Index end) {
  for (Index row = begin; row < end; ++row) loss_of_row(problem, row);
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
