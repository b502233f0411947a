// The RMSNorm of a few rows of x, which each block of a product repeats for itself.
#pragma once

#include "common/linear.h"
#include "ptx/math.cuh"
#include "ptx/shared.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Scalar = Element<Config::kType>;
constexpr int kRun = 8;  // elements in one load
using Run = Vector<Config::kType, kRun>;

FUSEDOPS_INLINE Scalar* row_of(const Rows& matrix, Index row) {
  return static_cast<Scalar*>(matrix.data) + row * matrix.stride;
}

// The block's first kWarps warps call this, and `sync` is a barrier for them. A row has as many warps as leave every
// other row the same. `keep(row, depth, run)` gets the results from `begin` to `end`, which are zeros past x's end.
template <int kWarps, class Sync, class Keep>
FUSEDOPS_INLINE void normalise_rows(const LinearGroup& group, int begin, int end, Sync sync, Keep keep) {
  __shared__ float shares[kWarps];
  const LinearProblem& problem = group.parts[0];
  const int rows = problem.epilogue.rows, row_warps = kWarps / rows, row = threadIdx.x / kWarpSize / row_warps;
  const int step = row_warps * kWarpSize * kRun, first = threadIdx.x * kRun - row * step;
  float squares = 0.f;
#pragma unroll 2
  for (int depth = first; depth < problem.depth && row < rows; depth += step) {
    const Run x = Run::load(row_of(problem.x, row), depth);
    prefetch_to_l1(row_of(group.gain, 0) + depth);
#pragma unroll
    for (int i = 0; i < kRun; ++i) squares = fmaf(x[i], x[i], squares);
  }
  squares = lane_sum<kWarpSize>(squares);
  if (lane_index() == 0) shares[threadIdx.x / kWarpSize] = squares;
  sync();

  squares = 0.f;
  for (int i = 0; i < row_warps && row < rows; ++i) squares += shares[row * row_warps + i];
  const float factor = rsqrtf(squares / problem.depth + group.eps);
#pragma unroll 1
  for (int depth = begin + first; depth < end && row < rows; depth += step) {
    float values[kRun] = {};
    if (depth < problem.depth) {
      const Run x = Run::load(row_of(problem.x, row), depth), gain = Run::load(group.gain.data, depth);
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = x[i] * factor * (gain[i] + group.gain_offset);
    }
    keep(row, depth, Run::round(values));
  }
}

}  // namespace fusedops
