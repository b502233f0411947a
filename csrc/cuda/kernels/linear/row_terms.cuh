// The terms of a product of few rows, which are short enough for plain arithmetic. Their x is in fp32.
#pragma once

#include "common/linear.h"
#include "ptx/shared.cuh"

namespace fusedops {

constexpr bool kHasTerms = Config::kTermType != Dtype::kNone;

// A column past the last reads the last.
FUSEDOPS_INLINE const Element<Config::kTermType>* weights_of(const LinearGroup& group, const Term& term, int column) {
  const int columns = group.parts[Config::kGated ? 0 : term.target].epilogue.columns;
  return static_cast<const Element<Config::kTermType>*>(term.weight.data) +
         min(column, columns - 1) * term.weight.stride;
}

template <class Visit>
FUSEDOPS_INLINE void each_term_for(const LinearGroup& group, int target, Visit visit) {
#pragma unroll 1
  for (int i = 0; kHasTerms && i < group.term_count; ++i) {
    if (group.terms[i].target == target) visit(group.terms[i]);
  }
}

FUSEDOPS_INLINE void prefetch_terms(const LinearGroup& group, int target, int column) {
  each_term_for(group, target, [&](const Term& term) { prefetch_to_l2(weights_of(group, term, column)); });
}

// Adds to the sums of kCount columns, kStep apart.
template <int kCount, int kStep = 1>
FUSEDOPS_INLINE void add_terms(float* sums, const LinearGroup& group, int target, int row, int column) {
  if constexpr (kHasTerms) {
    each_term_for(group, target, [&](const Term& term) {
      const float* x = static_cast<const float*>(term.x.data) + row * term.x.stride;
#pragma unroll 8
      for (int depth = 0; depth < term.depth; ++depth) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const float weight = to_float<Config::kTermType>(weights_of(group, term, column + i * kStep)[depth]);
          sums[i] = fmaf(x[depth], weight, sums[i]);
        }
      }
    });
  }
}

}  // namespace fusedops
