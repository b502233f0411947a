// A warp's 16 rows by 64 columns of 16-bit values, in pairs in the order of a fragment.
#pragma once

#include "tiles/fragment.cuh"

namespace fusedops {

using Box = u32[kBoxColumns / 4];

// A box on its way from global memory. It is read 16 bytes a lane, and nothing waits for it until it is dealt out.
template <int kColumns = kBoxColumns>
class ArrivingBox {
 public:
  // `rows` point at this lane's upper and lower row. Past `columns`, a multiple of 8, the box holds zeros.
  template <class Scalar>
  FUSEDOPS_INLINE void load(const Scalar* const (&rows)[2], int first, int columns) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int column = first + (i / 2 * kQuad + lane_in_quad()) * 8;
      runs_[i] = load_once(rows[i % 2] + column, column < columns);
    }
  }

  FUSEDOPS_INLINE void deal(u32* box) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      u32 words[kQuad] = {runs_[i].x, runs_[i].y, runs_[i].z, runs_[i].w};
      transpose_in_quad(words);
#pragma unroll
      for (int j = 0; j < kQuad; ++j) box[(i / 2 * kQuad + j) * 2 + i % 2] = words[j];
    }
  }

 private:
  static constexpr int kRuns = kColumns / 4 * sizeof(u32) / sizeof(uint4);
  uint4 runs_[kRuns];
};

}  // namespace fusedops
