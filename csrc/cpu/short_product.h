// The fp32 product for few rows. BLAS spends most of such a product repacking the weights, which this reads in place.
#pragma once

#include "cpu/kernels.h"
#include "cpu/panel.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// Part of the depth of x, as panels with a row in each lane.
class RowPanels {
 public:
  static constexpr int kDepth = 512;

  RowPanels(const ShortProduct& problem, int start)
      : problem_(problem),
        start_(start),
        depth_(lesser(kDepth, problem.depth - start)),
        count_(ceil_div(problem.rows, kPanelWidth)) {
    for (int first = 0; first < count_ * kPanelWidth; first += kLanes) {
      for (int depth = 0; depth < depth_; depth += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const Index row = lesser(first + i, problem.rows - 1);
          square[i] = read(problem.x, row, start + depth, depth_ - depth);
        }
        transpose(square);
        for (int i = 0; i < kLanes; ++i)
          panels_[first / kPanelWidth][depth + i][first / kLanes % kPanelVectors] = square[i];
      }
    }
  }

  // Adds its share to `columns` of y, at most kShortColumns. The first part of the depth overwrites them.
  void multiply_columns(Index column, int columns) const {
    const Index stride = problem_.weight.stride;
    const float* weights = static_cast<const float*>(problem_.weight.data) + column * stride + start_;
    Sums sums[kMaxPanels];
    __builtin_memset(sums, 0, count_ * sizeof(Sums));
    for (int part = 0; part < depth_; part += kLongestSum) {
      for (int panel = 0; panel < count_; ++panel) {
        multiply({weights + part, stride, 1}, columns, panels_[panel] + part, lesser(kLongestSum, depth_ - part),
                 [&](int at, int v, Floats sum) {
                   sums[panel][at][v] += sum;
                   // The same part of the next columns' weights. The hardware does not foresee this order of reads.
                   const float* ahead = weights + (at + kShortColumns) * stride + part + v * kLongestSum / 2;
                   __builtin_prefetch(ahead, 0, 2);
                   __builtin_prefetch(ahead + kLongestSum / 4, 0, 2);
                 });
      }
    }
    for (int first = 0; first < problem_.rows; first += kLanes) {
      for (int at = 0; at < columns; at += kLanes)
        write(sums[first / kPanelWidth] + at, first, column + at, lesser(kLanes, columns - at));
    }
  }

 private:
  static constexpr int kMaxPanels = kMaxShortRows / kPanelWidth;
  using Sums = PanelRow[ceil_div(kShortColumns, kLanes) * kLanes];

  // One vector, with zeros past `count`.
  FUSEDOPS_INLINE static Floats read(const Rows& matrix, Index row, Index column, int count) {
    const float* source = static_cast<const float*>(matrix.data) + row * matrix.stride + column;
    if (count >= kLanes) return load(source);
    Floats values = {};
    for (int i = 0; i < count; ++i) values[i] = source[i];
    return values;
  }

  // The square of y from row `first` and `column` on.
  FUSEDOPS_INLINE void write(const PanelRow* sums, int first, Index column, int columns) const {
    Floats square[kLanes];
    for (int i = 0; i < kLanes; ++i) square[i] = sums[i][first / kLanes % kPanelVectors];
    transpose(square);
    for (int i = 0; i < lesser(kLanes, problem_.rows - first); ++i) {
      if (start_ > 0) square[i] += read(problem_.y, first + i, column, columns);
      float* y = static_cast<float*>(problem_.y.data) + (first + i) * problem_.y.stride + column;
      if (columns == kLanes) {
        store(y, square[i]);
      } else {
        for (int j = 0; j < columns; ++j) y[j] = square[i][j];
      }
    }
  }

  const ShortProduct& problem_;
  const int start_, depth_, count_;
  PanelRow panels_[kMaxPanels][kDepth];
};

// Writes the columns from `begin` to `end` of x @ weight^T to y.
inline void short_product(const ShortProduct& problem, Index begin, Index end) {
  for (int start = 0; start < problem.depth; start += RowPanels::kDepth) {
    const RowPanels x(problem, start);
    for (Index column = begin; column < end; column += kShortColumns)
      x.multiply_columns(column, lesser<Index>(kShortColumns, end - column));
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
