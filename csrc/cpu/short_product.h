// The fp32 product for few rows. BLAS spends most of such a product repacking the weights, which this reads in place.
#pragma once

#include "cpu/kernels.h"
#include "cpu/panel.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

constexpr int kProductDepth = 512;   // of x, packed at once
constexpr int kProductColumns = 24;  // of weights, which stay in cache from one panel to the next

// Writes the columns from `begin` to `end` of x @ weight^T to y.
inline void short_product(const ShortProduct& problem, Index begin, Index end) {
  const int rows = problem.rows;
  const auto row_of = [](const Rows& matrix, Index row) {
    return static_cast<float*>(matrix.data) + row * matrix.stride;
  };

  for (int start = 0; start < problem.depth; start += kProductDepth) {
    const int depth = lesser(kProductDepth, problem.depth - start);
    PanelRow panels[kMaxShortRows / kPanelWidth][kProductDepth];
    for (int row = 0; row < ceil_div(rows, kPanelWidth) * kPanelWidth; ++row) {
      const float* x = row_of(problem.x, lesser(row, rows - 1)) + start;
      for (int i = 0; i < depth; ++i) lane(panels[row / kPanelWidth][i], row % kPanelWidth) = x[i];
    }

    for (Index column = begin; column < end; column += kProductColumns) {
      const int count = lesser<Index>(kProductColumns, end - column);
      const Matrix weights = {row_of(problem.weight, column) + start, problem.weight.stride, 1};
      for (int first = 0; first < rows; first += kPanelWidth) {
        PanelRow sums[kProductColumns] = {};
        for (int part = 0; part < depth; part += kLongestSum) {
          multiply({weights.data + part, weights.row_stride, 1}, count, panels[first / kPanelWidth] + part,
                   lesser(kLongestSum, depth - part), [&](int at, int v, Floats sum) {
                     sums[at][v] += sum;
                     // The same part of the next columns' weights. The hardware does not foresee this order of reads.
                     const float* ahead =
                         weights.data + (at + kProductColumns) * weights.row_stride + part + v * kLongestSum / 2;
                     __builtin_prefetch(ahead, 0, 2);
                     __builtin_prefetch(ahead + kLongestSum / 4, 0, 2);
                   });
        }
        for (int row = first; row < lesser(first + kPanelWidth, rows); ++row) {
          float* y = row_of(problem.y, row) + column;
          for (int i = 0; i < count; ++i) y[i] = lane(sums[i], row - first) + (start > 0 ? y[i] : 0.f);
        }
      }
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
