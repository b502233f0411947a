// Rotary embedding of a product's fragment. A tile holds whole heads, and a lane both channels of each of its pairs.
#pragma once

#include "common/linear.h"
#include "tiles/box.cuh"

namespace fusedops {

class FragmentRotation {
 public:
  // Starts the loads of the tables for the 16 rows from `first_row` on.
  FUSEDOPS_INLINE void load(const HeadRotation& rotation, int first_row, int rows) {
    const Scalar *cos[2], *sin[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 row = min(first_row + lane_row() + 8 * half, rows - 1), tokens = rotation.tokens;
      const Index offset = row / tokens * rotation.sample_stride + row % tokens * rotation.token_stride;
      cos[half] = static_cast<const Scalar*>(rotation.cos) + offset;
      sin[half] = static_cast<const Scalar*>(rotation.sin) + offset;
    }
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      cos_[box].load(cos, box * kBoxColumns, kDim);
      sin_[box].load(sin, box * kBoxColumns, kDim);
    }
  }

  template <int kCount>
  FUSEDOPS_INLINE void apply(const HeadRotation& rotation, int part, float (&sums)[kCount]) const {
#pragma unroll
    for (int head = 0; Config::kHeadNorm && head < kCount; head += kValues) normalise(rotation, part, sums + head);

    u32 cos[kValues / 2], sin[kValues / 2];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      cos_[box].deal(cos + box * kBoxColumns / 4);
      sin_[box].deal(sin + box * kBoxColumns / 4);
    }
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 2) {
      const int j = i + kValues / 2;
      const float2 cos_a = unpack<Config::kType>(cos[i / 2]), sin_a = unpack<Config::kType>(sin[i / 2]);
      const float2 cos_b = unpack<Config::kType>(cos[j / 2]), sin_b = unpack<Config::kType>(sin[j / 2]);
#pragma unroll
      for (int head = 0; head < kCount; head += kValues) {
        const float2 a = {sums[head + i], sums[head + i + 1]}, b = {sums[head + j], sums[head + j + 1]};
        sums[head + i] = a.x * cos_a.x - b.x * sin_a.x;
        sums[head + i + 1] = a.y * cos_a.y - b.y * sin_a.y;
        sums[head + j] = b.x * cos_b.x + a.x * sin_b.x;
        sums[head + j + 1] = b.y * cos_b.y + a.y * sin_b.y;
      }
    }
  }

 private:
  using Scalar = Element<Config::kType>;
  static constexpr int kDim = greater(Config::kRotaryDim, kBoxColumns), kBoxes = kDim / kBoxColumns;
  static constexpr int kValues = kDim / 2;  // that a lane holds of one head

  FUSEDOPS_INLINE static void normalise(const HeadRotation& rotation, int part, float* head) {
    float factors[2] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) factors[half_of(i)] = fmaf(head[i], head[i], factors[half_of(i)]);
#pragma unroll
    for (float& factor : factors) factor = rsqrtf(lane_sum<kQuad>(factor) / kDim + rotation.eps);
    const u32* gains = static_cast<const u32*>(rotation.gains[part]) + lane_in_quad();
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float2 gain = unpack<Config::kType>(gains[column_of(i) / 2]);
      head[i] *= factors[half_of(i)] * (gain.x + rotation.gain_offset);
      head[i + 1] *= factors[half_of(i)] * (gain.y + rotation.gain_offset);
    }
  }

  ArrivingBox cos_[kBoxes], sin_[kBoxes];
};

}  // namespace fusedops
