// Appends to a paged cache.
#pragma once

#include "cpu/head.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

inline void append(const AppendProblem& problem, Index begin, Index end) {
  for (Index item = begin; item < end; ++item) {
    const Index sample = item / problem.sample_moves(), index = item % problem.sample_moves();
    if (index == 0) problem.new_lengths[sample] = problem.length(sample) + problem.tokens;
    const AppendProblem::Move move = problem.move(sample, index);
    float row[kHeadFloats], cos[kHeadFloats], sin[kHeadFloats];
    widen(row, move.from, problem.k.dtype, 0, move.channels);
    widen(cos, problem.cos.data, problem.cos.dtype, move.position * problem.cos.stride, move.pairs);
    widen(sin, problem.sin.data, problem.sin.dtype, move.position * problem.sin.stride, move.pairs);
    for (int pair = 0; pair < move.pairs; ++pair) {
      const float a = row[problem.first_of(pair)], b = row[problem.second_of(pair)];
      row[problem.first_of(pair)] = a * cos[pair] - b * sin[pair];
      row[problem.second_of(pair)] = b * cos[pair] + a * sin[pair];
    }
    narrow(move.to, problem.k.dtype, 0, row, move.channels);
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
