// The backward of activation(before) * up, on one box of the product that makes its result's gradient.
#pragma once

#include "linear/activation.cuh"
#include "tiles/box.cuh"

namespace fusedops {

class BoxBackward {
 public:
  // Asks L2 for what a warp's boxes of one row block will read.
  template <int kColumns>
  FUSEDOPS_INLINE static void prefetch(const LinearGroup& group, int first_row, int first_column) {
    const bool is_up = lane_index() >= kFragmentRows;
    if (is_up && !Config::kBackwardGated) return;
    const Scalar* row = row_of(group, is_up, first_row + lane_index() % kFragmentRows) + first_column;
#pragma unroll
    for (int column = 0; column < kColumns; column += kBoxColumns) {
      if (first_column + column < group.parts[0].epilogue.columns) prefetch_to_l2(row + column);
    }
  }

  FUSEDOPS_INLINE BoxBackward(const LinearGroup& group, const float* dy, int first_row, int column) {
    ArrivingBox<> before, up;
    load(before, group, false, first_row, column);
    if constexpr (Config::kBackwardGated) load(up, group, true, first_row, column);
    before.deal(d_before);
    if constexpr (Config::kBackwardGated) up.deal(d_up);
#pragma unroll
    for (int i = 0; i < kBoxColumns / 4; ++i) {
      const float2 x = unpack<kType>(d_before[i]);
      const float2 outer = {dy[2 * i], dy[2 * i + 1]};
      const float2 factor = Config::kBackwardGated ? unpack<kType>(d_up[i]) : float2{1.f, 1.f};
      d_before[i] = pack<kType>(through_activation<kActivation, kType>(outer.x * factor.x, x.x),
                                through_activation<kActivation, kType>(outer.y * factor.y, x.y));
      if constexpr (Config::kBackwardGated) d_up[i] = pack<kType>(outer.x * activated(x.x), outer.y * activated(x.y));
    }
  }

  Box d_before, d_up;

 private:
  static constexpr Dtype kType = Config::kType;
  static constexpr Activation kActivation = Config::kActivation;
  using Scalar = Element<kType>;

  // The sigmoid as `through_activation` works it out, so that both share one exponential.
  FUSEDOPS_INLINE static float activated(float x) {
    if constexpr (kActivation == Activation::kNone || kActivation == Activation::kRelu ||
                  kActivation == Activation::kGelu) {
      return activate<kActivation, kType>(x);
    } else {
      return x * Sigmoid<kActivation, kType>(x).value;
    }
  }

  // A row past the last reads the last.
  FUSEDOPS_INLINE static const Scalar* row_of(const LinearGroup& group, bool is_up, int row) {
    const Rows& kept = is_up ? group.backward.up : group.backward.before;
    return static_cast<const Scalar*>(kept.data) + min(row, int(group.parts[0].epilogue.rows) - 1) * kept.stride;
  }

  FUSEDOPS_INLINE static void load(ArrivingBox<>& box, const LinearGroup& group, bool is_up, int first_row,
                                   int column) {
    const int row = first_row + lane_row();
    box.load({row_of(group, is_up, row), row_of(group, is_up, row + 8)}, column, group.parts[0].epilogue.columns);
  }
};

}  // namespace fusedops
