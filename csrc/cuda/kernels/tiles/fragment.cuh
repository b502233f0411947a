// How tensor cores spread 16 rows of a product over a warp. mma.sync and wgmma agree on it.
//
// A quad of four lanes shares two rows, 8 apart. For each group of 8 columns a lane holds four values: two adjacent
// columns of its upper row, then the same two of its lower row.
#pragma once

#include "ptx/math.cuh"
#include "ptx/shared.cuh"

namespace fusedops {

constexpr int kFragmentRows = 16;
constexpr int kQuad = 4;

template <int kColumns>
using Fragment = float[kColumns / 2];

FUSEDOPS_INLINE int lane_row() { return lane_index() / kQuad; }
FUSEDOPS_INLINE int lane_in_quad() { return lane_index() % kQuad; }

// Value i of a fragment lies at row lane_row() + 8 * half_of(i), column 2 * lane_in_quad() + column_of(i).
FUSEDOPS_INLINE constexpr int half_of(int i) { return i / 2 % 2; }
FUSEDOPS_INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <int kCount>
FUSEDOPS_INLINE void fill(float (&values)[kCount], float value) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = value;
}

template <int kCount>
FUSEDOPS_INLINE void multiply(float (&values)[kCount], const float (&factors)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factors[i];
}

// Rounds a fragment to 16 bits. Each four registers are then the A operand for 16 columns of the next product.
template <Dtype kType, int kCount>
FUSEDOPS_INLINE void pack_fragment(u32 (&packed)[kCount / 2], const float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) packed[i] = pack<kType>(values[2 * i], values[2 * i + 1]);
}

// Writes 64 packed columns as 16 rows of a box with the 128-byte swizzle, from `first_row`'s address on.
FUSEDOPS_INLINE void store_box_rows(u32 first_row, const u32* packed) {
  const int row = lane_index() % kFragmentRows;
#pragma unroll
  for (int i = 0; i < kBoxColumns / 16; ++i) {
    const int swizzled_chunk = (2 * i + lane_index() / kFragmentRows) ^ row % 8;
    store_matrices(first_row + row * kBoxRowBytes + swizzled_chunk * sizeof(uint4), packed + 4 * i);
  }
}

// Transposes the 4 x 4 words that a quad holds, so that each lane has 16 adjacent bytes of a row.
FUSEDOPS_INLINE uint4 transpose_in_quad(u32 (&words)[kQuad]) {
#pragma unroll
  for (int step = 1; step < kQuad; step *= 2) {
    const bool upper = lane_index() & step;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i & step) continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + step], step);
      words[i] = upper ? received : words[i];
      words[i + step] = upper ? words[i + step] : received;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace fusedops
