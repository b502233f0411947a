// What a norm's forward and backward kernels share: kRowThreads threads work on one row, with kVectors runs each.
#pragma once

#include "common/norm.h"
#include "ptx/shared.cuh"
#include "tiles/reduce.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kVector = Config::kVector, kVectors = Config::kVectors, kRowThreads = Config::kRowThreads;
constexpr int kSpan = kRowThreads * kVectors * kVector;  // the columns that a row's threads hold at once

FUSEDOPS_INLINE int column(int start, int v) { return start + (v * kRowThreads + threadIdx.x % kRowThreads) * kVector; }

template <int kSlot, int kCount>
FUSEDOPS_INLINE void row_sums(float (&values)[kCount]) {
  reduce<kRowThreads, kSlot>(values, [](float a, float b) { return a + b; });
}

template <int kSlot>
FUSEDOPS_INLINE float row_sum(float value) {
  float values[1] = {value};
  row_sums<kSlot>(values);
  return values[0];
}

// From the mean and the mean square of the deviations. Their own mean is the first pass's rounding error: taking it
// out keeps a constant row exactly zero, and small noise around a large value accurate.
struct Spread {
  float drift, scale;

  FUSEDOPS_INLINE Spread(float mean, float mean_square, float eps) : drift(Config::kCentered ? mean : 0.f) {
    const float variance = mean_square - drift * drift;
    scale = rsqrtf((variance < 0.f ? 0.f : variance) + eps);
  }
};

// Starts a later row on its way to L2, which keeps memory busy while this one is reduced.
template <Dtype kType>
FUSEDOPS_INLINE void prefetch_row(const Rows& rows, Index row, int width) {
  constexpr int kStep = 64 / size_of(kType);
  const auto* start = static_cast<const Element<kType>*>(rows.data) + row * rows.stride;
#pragma unroll
  for (int column = threadIdx.x % kRowThreads * kStep; column < kSpan; column += kRowThreads * kStep) {
    if (column < width) prefetch_to_l2(start + column);
  }
}

// From the row of a gain, a bias or a gate that goes with this row of x.
template <Dtype kType>
FUSEDOPS_INLINE Vector<kType, kVector> load_shared_row(const Rows& rows, Sharing sharing, Index row, int column) {
  return Vector<kType, kVector>::load(rows.data, (Config::kVaries ? sharing.row_for(row) * rows.stride : 0) + column);
}

template <class Problem>
FUSEDOPS_INLINE void apply_gate(const Problem& problem, float (&values)[kVector], Index row, int column) {
  if constexpr (Config::kGate != Dtype::kNone) {
    const auto gate = load_shared_row<Config::kGate>(problem.gate, problem.of_gate, row, column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] *= gate[i];
  }
}

FUSEDOPS_INLINE void drop(const Dropout& dropout, float (&values)[kVector], Index row, int column) {
  if constexpr (!Config::kDropout) return;
  const u32 kept = dropout.kept_in_row(row, column);
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] *= kept >> i & 1 ? dropout.scale : 0.f;
}

}  // namespace fusedops
