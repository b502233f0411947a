// Rotary embedding of a product's fragment. A tile holds whole heads, and a lane both channels of each of its pairs.
#pragma once

#include "common/linear.h"
#include "tiles/box.cuh"

namespace fusedops {

constexpr int kRotaryDim = greater(Config::kRotaryDim, kBoxColumns), kRotaryPairs = kRotaryDim / 2;

// The tables' entries for a warp's 16 rows, on their way from global memory.
struct ArrivingTables {
  ArrivingBox<kRotaryPairs> cos, sin;

  FUSEDOPS_INLINE void load(const HeadRotation& rotation, int first_row, int rows, bool needed) {
    const Element<Config::kType>*cos_rows[2], *sin_rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 row = min(first_row + lane_row() + 8 * half, rows - 1), tokens = rotation.tokens;
      const Index offset = row / tokens * rotation.sample_stride + row % tokens * rotation.token_stride;
      cos_rows[half] = static_cast<const Element<Config::kType>*>(rotation.cos) + offset;
      sin_rows[half] = static_cast<const Element<Config::kType>*>(rotation.sin) + offset;
    }
    cos.load(cos_rows, 0, needed ? kRotaryPairs : 0);
    sin.load(sin_rows, 0, needed ? kRotaryPairs : 0);
  }
};

class FragmentRotation {
 public:
  FUSEDOPS_INLINE explicit FragmentRotation(const ArrivingTables& tables) {
    if constexpr (Config::kRotaryDim > 0) {
      tables.cos.deal(cos_);
      tables.sin.deal(sin_);
    }
  }

  // To this lane's values of one head.
  FUSEDOPS_INLINE void apply(const HeadRotation& rotation, int part, float* head) const {
    if constexpr (Config::kHeadNorm) normalise(rotation, part, head);
    Config::kInterleaved ? turn_neighbours(head) : turn_halves(head);
  }

 private:
  static constexpr int kValues = kRotaryDim / 2;  // that a lane holds of one head

  FUSEDOPS_INLINE static void turn(float& a, float& b, float cos, float sin) {
    const float turned = a * cos - b * sin;
    b = b * cos + a * sin;
    a = turned;
  }

  FUSEDOPS_INLINE void turn_halves(float* head) const {
#pragma unroll
    for (int i = 0; i < kValues / 2; i += 2) {
      const float2 cos = unpack<Config::kType>(cos_[i / 2]), sin = unpack<Config::kType>(sin_[i / 2]);
      turn(head[i], head[i + kValues / 2], cos.x, sin.x);
      turn(head[i + 1], head[i + 1 + kValues / 2], cos.y, sin.y);
    }
  }

  // Of each 8 pairs, a lane turns those numbered lane_in_quad() and 4 more. It was dealt the entries of two others.
  FUSEDOPS_INLINE void turn_neighbours(float* head) const {
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const int word = i / 8 * 2 + half_of(i), holder = i / 4 % 2 * 2 + lane_in_quad() / 2;
      const auto entry = [&](u32 own) {
        const float2 two = unpack<Config::kType>(__shfl_sync(kAllLanes, own, holder, kQuad));
        return lane_in_quad() % 2 ? two.y : two.x;
      };
      turn(head[i], head[i + 1], entry(cos_[word]), entry(sin_[word]));
    }
  }

  FUSEDOPS_INLINE static void normalise(const HeadRotation& rotation, int part, float* head) {
    float factors[2] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) factors[half_of(i)] = fmaf(head[i], head[i], factors[half_of(i)]);
#pragma unroll
    for (float& factor : factors) factor = rsqrtf(lane_sum<kQuad>(factor) / kRotaryDim + rotation.eps);
    const u32* gains = static_cast<const u32*>(rotation.gains[part]) + lane_in_quad();
#pragma unroll
    for (int i = 0; i < kValues; i += 2) {
      const float2 gain = unpack<Config::kType>(gains[column_of(i) / 2]);
      head[i] *= factors[half_of(i)] * (gain.x + rotation.gain_offset);
      head[i + 1] *= factors[half_of(i)] * (gain.y + rotation.gain_offset);
    }
  }

  u32 cos_[kValues / 4], sin_[kValues / 4];
};

}  // namespace fusedops
