// The fp32 product for many rows. Blocks of the weights are packed into panels that stay in L2, with a column in each
// lane, and strips of x pass them from L1.
#pragma once

#include "cpu/kernels.h"
#include "cpu/panel.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// Part of the depth of one block of columns.
class WeightBlock {
 public:
  static constexpr int kDepth = 512;

  WeightBlock(const LongProduct& problem, int column, int start)
      : problem_(problem),
        column_(column),
        columns_(lesser(problem.block_columns(), problem.columns - column)),
        start_(start),
        depth_(lesser(kDepth, problem.depth - start)) {
    for (int first = 0; first < ceil_div(columns_, kPanelWidth) * kPanelWidth; first += kLanes) {
      PanelRow* panel = panels_[first / kPanelWidth];
      for (int depth = 0; depth < depth_; depth += kLanes) {
        Floats square[kLanes];
        read_square(square, first, depth);
        for (int i = 0; i < kLanes; ++i) panel[depth + i][first / kLanes % kPanelVectors] = square[i];
      }
    }
  }

  // Adds its share to these rows of y. The first part of the depth adds it to the bias instead.
  void multiply_strip(Index row, int rows) const {
    const float* x = static_cast<const float*>(problem_.x.data) + row * problem_.x.stride + start_;
    for (int first = 0; first < columns_; first += kPanelWidth) {
      PanelRow sums[kStripRows] = {};
      for (int part = 0; part < depth_; part += kLongestSum) {
        multiply({x + part, problem_.x.stride, 1}, rows, panels_[first / kPanelWidth] + part,
                 lesser(kLongestSum, depth_ - part), [&](int at, int v, Floats sum) { sums[at][v] += sum; });
      }
      const float* bias = problem_.bias ? problem_.bias + column_ + first : nullptr;
      for (int at = 0; at < rows; ++at) {
        float* y = static_cast<float*>(problem_.y.data) + (row + at) * problem_.y.stride + column_ + first;
        store_sum(y, start_ > 0 ? y : bias, sums[at], columns_ - first);
      }
    }
  }

 private:
  // A vector for each step in depth. Past the weights' edges it holds zeros.
  FUSEDOPS_INLINE void read_square(Floats (&square)[kLanes], int first, int depth) const {
    const auto [across, down] = problem_.weight_strides;
    const float* corner = problem_.weight + (column_ + first) * across + (start_ + depth) * down;
    if (first + kLanes <= columns_ && depth + kLanes <= depth_) {
      for (int i = 0; i < kLanes; ++i) square[i] = load(corner + i * (down == 1 ? across : down));
      if (down == 1) transpose(square);
      return;
    }
    for (int i = 0; i < kLanes; ++i) {
      const int count = depth + i < depth_ ? lesser(kLanes, columns_ - first) : 0;
      square[i] = Floats{};
      for (int column = 0; column < count; ++column) square[i][column] = corner[column * across + i * down];
    }
  }

  FUSEDOPS_INLINE static void store_sum(float* y, const float* before, PanelRow& sums, int count) {
    if (count >= kPanelWidth) {
      for (int v = 0; v < kPanelVectors; ++v) {
        store(y + v * kLanes, before ? sums[v] + load(before + v * kLanes) : sums[v]);
      }
    } else {
      for (int i = 0; i < count; ++i) y[i] = before ? lane(sums, i) + before[i] : lane(sums, i);
    }
  }

  const LongProduct& problem_;
  const int column_, columns_, start_, depth_;
  PanelRow panels_[LongProduct::kMaxBlockColumns / kPanelWidth][kDepth];
};

inline void long_product(const LongProduct& problem, Index begin, Index end) {
  for (Index block = begin / problem.rows; block * problem.rows < end; ++block) {
    const Index first = greater<Index>(begin - block * problem.rows, 0);
    const Index last = lesser(end - block * problem.rows, problem.rows);
    for (int start = 0; start < problem.depth; start += WeightBlock::kDepth) {
      const WeightBlock weights(problem, block * problem.block_columns(), start);
      for (Index row = first; row < last; row += kStripRows) {
        weights.multiply_strip(row, lesser<Index>(kStripRows, last - row));
      }
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
