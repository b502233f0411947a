// The scales of an FP8 product.
#pragma once

#include "common/linear.h"
#include "tiles/fragment.cuh"

namespace fusedops {

// They are in fp32. Those of the weights are adjacent, or all one.
template <int kRowBlocks, int kRowsApart>
class FragmentScales {
 public:
  // Before the products, which hide these loads.
  FUSEDOPS_INLINE void load(const LinearProblem& part, int first_row, int column) {
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const int row = min(first_row + i / 2 * kRowsApart + i % 2 * 8 + lane_row(), int(part.epilogue.rows) - 1);
      of_rows_[i / 2][i % 2] = *entry(part.x_scale, row);
    }
    const int own = min(column + lane_index() * 8, part.epilogue.columns - 1);
    prefetch_to_l1(entry(part.scale, own));
    if constexpr (Config::kGated) prefetch_to_l1(entry(part.up_scale, own));
  }

  // Scales the sums, and adds the bias.
  FUSEDOPS_INLINE void apply(Fragment<Config::kTileN> (&sums)[kRowBlocks], const LinearProblem& part,
                             int column) const {
    constexpr int kColumns = Config::kGated ? Config::kTileN / 2 : Config::kTileN;
    const u32* bias = static_cast<const u32*>(part.epilogue.bias.data);
#pragma unroll
    for (int i = 0; i < Config::kTileN / 2; i += 4) {
      const bool is_up = column_of(i) >= kColumns;
      const int own = min(column + column_of(i) % kColumns + 2 * lane_in_quad(), part.epilogue.columns - 2);
      const Rows& scales = is_up ? part.up_scale : part.scale;
      const float2 scale = scales.stride == 0 ? float2{*entry(scales, 0), *entry(scales, 0)}
                                              : *reinterpret_cast<const float2*>(entry(scales, 0) + own);
      const float2 added = unpack<Config::kType>(Config::kBias && !is_up && bias != nullptr ? bias[own / 2] : 0);
#pragma unroll
      for (int j = 0; j < 4 * kRowBlocks; ++j) {
        float& sum = sums[j / 4][i + j % 4];
        sum = fmaf(sum * (j % 2 ? scale.y : scale.x), of_rows_[j / 4][half_of(j)], j % 2 ? added.y : added.x);
      }
    }
  }

 private:
  FUSEDOPS_INLINE static const float* entry(const Rows& scales, int row) {
    return static_cast<const float*>(scales.data) + row * scales.stride;
  }

  float of_rows_[kRowBlocks][2];
};

}  // namespace fusedops
