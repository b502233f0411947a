// The epilogue of one row of a tile, which one warp takes. A lane holds every 32nd column, and so both channels of each
// pair that rotary turns, and a gate's column beside the same one of `up`.
#pragma once

#include "launch_params.h"
#include "linear/activation.cuh"
#include "linear/input_norm.cuh"
#include "linear/row_terms.cuh"
#include "linear/scales.cuh"

namespace fusedops {

constexpr int kLaneSums = Config::kTileN / kWarpSize;
constexpr int kLaneResults = Config::kGated ? kLaneSums / 2 : kLaneSums;
constexpr int kOutputColumns = kLaneResults * kWarpSize;

class RowEpilogue {
 public:
  // Starts the loads of all that the row needs besides its sums. A row past the last needs nothing.
  FUSEDOPS_INLINE void load(const LinearGroup& group, LinearGroup::Tile tile, int row) {
    const EpilogueProblem& after = group.parts[tile.part].epilogue;
    if (row >= after.rows) return;
#pragma unroll
    for (int i = 0; i < kLaneResults; ++i) {
      const int column = min(column_in(tile, i), after.columns - 1);
      if (after.bias.data) bias_[i] = load_half_word(row_of(after.bias, 0) + column);
      if (after.residual.data) residual_[i] = load_half_word(row_of(after.residual, row) + column);
    }
#pragma unroll
    for (int i = 0; is_byte(Config::kStored) && i < kLaneSums; ++i)
      scales_[i] = {scales_of(group, tile, i), min(column_in(tile, i % kLaneResults), after.columns - 1)};
    if constexpr (kRotates) {
      const HeadRotation& rotation = group.rotation;
      const u32 sample = u32(row) / rotation.tokens, token = u32(row) % rotation.tokens;
      const Index offset = sample * rotation.sample_stride + token * rotation.token_stride + lane_index();
#pragma unroll
      for (int i = 0; i < kLanePairs; ++i) {
        cos_[i] = load_half_word(static_cast<const Scalar*>(rotation.cos) + offset + i * kWarpSize);
        sin_[i] = load_half_word(static_cast<const Scalar*>(rotation.sin) + offset + i * kWarpSize);
      }
      const auto* gains = static_cast<const Scalar*>(rotation.gains[min(tile.part, 1)]);
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs && gains; ++i)
        gains_[i] = load_half_word(gains + lane_index() + i * kWarpSize);
      if (group.caches.slots) slot_ = group.caches.slots[token];
    }
#pragma unroll
    for (int i = 0; kHasTerms && i < kLaneSums; ++i) terms_[i] = 0.f;
#pragma unroll
    for (int i = 0; i < kLaneSums; i += kLaneResults)
      add_terms<kLaneResults, kWarpSize>(terms_ + i, group, tile.part + i / kLaneResults, row, column_in(tile, 0));
  }

  FUSEDOPS_INLINE void finish(const LinearGroup& group, LinearGroup::Tile tile, int row,
                              float (&sums)[kLaneSums]) const {
#pragma unroll
    for (int i = 0; is_byte(Config::kStored) && i < kLaneSums; ++i)
      sums[i] *= scales_[i].value(scales_of(group, tile, i));
#pragma unroll
    for (int i = 0; kHasTerms && i < kLaneSums; ++i) sums[i] += terms_[i];
#pragma unroll
    for (int i = 0; i < kLaneResults; ++i) {
      sums[i] = activate<Config::kActivation, Config::kType>(sums[i] + widen(bias_[i]));
      if constexpr (Config::kGated) sums[i] *= sums[i + kLaneResults];
      sums[i] += widen(residual_[i]);
    }
    if (kRotates && tile.part < 2) rotate(group.rotation, sums);
    const int columns = group.parts[tile.part].epilogue.columns;
    Scalar* to = destination(group, tile, row) + lane_index();
#pragma unroll
    for (int i = 0; i < kLaneResults; ++i) {
      if (column_in(tile, i) < columns) to[i * kWarpSize] = from_float<Config::kType>(sums[i]);
    }
  }

 private:
  static constexpr bool kRotates = Config::kRotaryDim > 0;
  static constexpr int kHeadDim = greater(Config::kRotaryDim, 2 * kWarpSize), kLanePairs = kHeadDim / 2 / kWarpSize;
  static_assert(!kRotates || kOutputColumns == kHeadDim);

  FUSEDOPS_INLINE static float widen(u32 x) { return unpack<Config::kType>(x).x; }
  FUSEDOPS_INLINE static int column_in(LinearGroup::Tile tile, int i) {
    return tile.column + i * kWarpSize + lane_index();
  }

  FUSEDOPS_INLINE static const Rows& scales_of(const LinearGroup& group, LinearGroup::Tile tile, int i) {
    return i < kLaneResults ? group.parts[tile.part].scale : group.parts[tile.part].up_scale;
  }

  FUSEDOPS_INLINE void rotate(const HeadRotation& rotation, float* head) const {
    if (rotation.gains[0]) {
      float squares = 0.f;
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs; ++i) squares = fmaf(head[i], head[i], squares);
      const float factor = rsqrtf(lane_sum<kWarpSize>(squares) / kHeadDim + rotation.eps);
#pragma unroll
      for (int i = 0; i < 2 * kLanePairs; ++i) head[i] *= factor * (widen(gains_[i]) + rotation.gain_offset);
    }
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const float a = head[i], b = head[i + kLanePairs], cos = widen(cos_[i]), sin = widen(sin_[i]);
      head[i] = a * cos - b * sin;
      head[i + kLanePairs] = b * cos + a * sin;
    }
  }

  // Of the row's first column in the tile.
  FUSEDOPS_INLINE Scalar* destination(const LinearGroup& group, LinearGroup::Tile tile, u32 row) const {
    const KeyValueCaches& caches = group.caches;
    if (!kRotates || tile.part == 0 || !caches.slots)
      return row_of(group.parts[tile.part].epilogue.y, row) + tile.column;
    if (slot_ < 0 || slot_ >= caches.capacity) __trap();  // as PyTorch's own index_copy_ does
    const Strided& cache = caches.tensors[tile.part - 1];
    const Index offset = cache.offset(row / group.rotation.tokens, tile.column / kHeadDim, slot_);
    return static_cast<Scalar*>(cache.data) + offset;
  }

  // A whole register for each element. Packing two into one would wait for their loads.
  u32 bias_[kLaneResults] = {}, residual_[kLaneResults] = {};
  u32 cos_[kLanePairs] = {}, sin_[kLanePairs] = {}, gains_[2 * kLanePairs] = {};
  ArrivingScale scales_[kLaneSums];
  float terms_[kLaneSums];
  Index slot_ = 0;
};

}  // namespace fusedops
