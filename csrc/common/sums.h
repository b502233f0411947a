// A gain's or a bias's gradient is a sum over all rows. Each worker of a backward kernel takes every `workers`-th row
// and writes a partial sum of its own, and a second kernel adds those in a fixed order, so the result is reproducible.
#pragma once

#include "common/types.h"

namespace fusedops {

struct ColumnSums {
  static constexpr int kMaxSums = 2;

  Rows results[kMaxSums];  // one row each; absent where that gradient is not wanted
  int columns, workers;
  float* partials;  // [kMaxSums, workers, columns]

  FUSEDOPS_INLINE constexpr bool wants(int sum) const { return results[sum].dtype != Dtype::kNone; }
  FUSEDOPS_INLINE constexpr bool wants_any() const { return wants(0) || wants(1); }
  FUSEDOPS_INLINE constexpr Index partial_count() const { return Index(kMaxSums) * workers * columns; }
  FUSEDOPS_INLINE constexpr float* partial(int sum, Index worker) const {
    return partials + (Index(sum) * workers + worker) * columns;
  }
};

}  // namespace fusedops
