// The sums over rows that are a gain's or a bias's gradient.
#pragma once

#include "common/sums.h"
#include "cpu/convert.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

inline void add_to_partial(const ColumnSums& sums, int sum, Index worker, int column, const float* values, int count) {
  if (!sums.wants(sum)) return;
  float* __restrict partial = sums.partial(sum, worker) + column;
  for (int i = 0; i < count; ++i) partial[i] += values[i];
}

inline void column_sums(const ColumnSums& sums, Index begin, Index end) {
  for (int sum = 0; sum < ColumnSums::kMaxSums; ++sum) {
    for (Index column = begin; column < end && sums.wants(sum); column += kPiece) {
      const int count = lesser<Index>(kPiece, end - column);
      double totals[kPiece] = {};
      for (int worker = 0; worker < sums.workers; ++worker) {
        const float* partial = sums.partial(sum, worker) + column;
        for (int i = 0; i < count; ++i) totals[i] += partial[i];
      }
      float rounded[kPiece];
      for (int i = 0; i < kPiece; ++i) rounded[i] = totals[i];
      narrow(sums.results[sum].data, sums.results[sum].dtype, column, rounded, count);
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
