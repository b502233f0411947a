// The small matrix product at the heart of attention and of the linear products.
#pragma once

#include "cpu/simd.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// A panel is a matrix whose rows are two vectors, one lane for each of kPanelWidth tokens or columns.
constexpr int kPanelVectors = 2;
constexpr int kPanelWidth = kPanelVectors * kLanes;
using PanelRow = Floats[kPanelVectors];

FUSEDOPS_INLINE float& lane(PanelRow& row, int index) { return reinterpret_cast<float*>(row)[index]; }

// Six rows at a time make twelve independent sums, which fill AVX2's registers and cover the multiplier's latency.
constexpr int kStripRows = 6;

constexpr int kLongestSum = 64;  // deeper products are summed in parts, which keeps the rounding error down

// A matrix read one element at a time, so any strides will do.
struct Matrix {
  const float* data;
  Index row_stride, column_stride;
};

template <int kRows, class Finish>
FUSEDOPS_INLINE void multiply_rows(Matrix a, int first, const PanelRow* b, int depth, Finish finish) {
  Floats sums[kRows][kPanelVectors] = {};
  const float* column = a.data + first * a.row_stride;
  for (int step = 0; step < depth; ++step, column += a.column_stride) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(column[row * a.row_stride]);
#pragma GCC unroll 2
      for (int v = 0; v < kPanelVectors; ++v) sums[row][v] += factor * b[step][v];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int v = 0; v < kPanelVectors; ++v) finish(first + row, v, sums[row][v]);
  }
}

// Calls finish(row, vector, sum) for each vector of the product of `a` (rows x depth) and the panel `b`.
template <class Finish>
FUSEDOPS_INLINE void multiply(Matrix a, int rows, const PanelRow* b, int depth, Finish finish) {
  int row = 0;
  for (; rows - row >= kStripRows && rows - row != 8; row += kStripRows)
    multiply_rows<kStripRows>(a, row, b, depth, finish);
  for (; rows - row >= 4; row += 4) multiply_rows<4>(a, row, b, depth, finish);
  for (; row < rows; ++row) multiply_rows<1>(a, row, b, depth, finish);
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
