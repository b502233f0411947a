// Decoding's two products, for one warp and one chunk of keys. K and V go straight to registers, and a key that no row
// sees is not read.
//
// Each quad owns one row. Each of its lanes holds the scores of the keys that MaskPlan deals to one word, and 16 of
// every 64 channels of the result.
#pragma once

#include "launch_params.h"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "tiles/fragment.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kChunkKeys = DecodeParams::kChunkKeys, kLaneKeys = kChunkKeys / kQuad;
constexpr int kLaneChannels = Config::kValueDim / kQuad, kLaneKeyChannels = Config::kHeadDim / kQuad;

using LaneScores = float[kLaneKeys];
using LaneOutput = float[kLaneChannels];

FUSEDOPS_INLINE int lane_key(int i) { return i / 2 * 8 + 2 * lane_in_quad() + i % 2; }
FUSEDOPS_INLINE int lane_channel(int i) { return i / 16 * 64 + 16 * lane_in_quad() + i % 16; }

// The tokens of one head, from some first one on.
template <Dtype kType>
struct Tokens {
  static constexpr int kRun = sizeof(uint4) / size_of(kType);  // channels in one load
  const Element<kType>* data;
  Index stride;
  int channels;

  FUSEDOPS_INLINE Tokens(const Strided& tensor, int channels, Place place)
      : data(static_cast<const Element<kType>*>(tensor.data) + place.offset_in(tensor)),
        stride(tensor.strides[2]),
        channels(channels) {}

  FUSEDOPS_INLINE const Element<kType>* at(int token, int channel) const { return data + token * stride + channel; }
};

// On tensor cores, with the lower eight of their rows unused. `read` has a bit for each of the lane's keys.
template <Dtype kType>
class DecodeProducts {
 public:
  using Source = Tokens<kType>;

  FUSEDOPS_INLINE void load_query(const Source& q) {
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) q_[run] = load(q, 0, run * kQuad + lane_in_quad(), true);
  }

  // As the B operand, a quad holds one key of each eight. The channels' order is free if q's agrees.
  FUSEDOPS_INLINE void score(LaneScores& scores, const Source& keys, const Source& values, u32 read) {
    const u32 quad_read = __shfl_sync(kAllLanes, read, lane_row() / 2) >> lane_row() % 2;
    fill(scores, 0.f);
#pragma unroll
    for (int first = 0; first < kKeyRuns; first += kRunsAtOnce) {
      uint4 k[kRunsAtOnce][2];
#pragma unroll
      for (int i = 0; i < 2 * kRunsAtOnce; ++i) {
        const int run = (first + i / 2) * kQuad + lane_in_quad();
        k[i / 2][i % 2] = load(keys, 8 * (i % 2) + lane_row(), run, quad_read >> 2 * (i % 2) & 1);
      }
      if constexpr (kLoadsBoth) load_values(values, read);
#pragma unroll
      for (int i = 0; i < 2 * kRunsAtOnce; ++i) {
        const uint4 &a = q_[first + i / 2], &b = k[i / 2][i % 2];
        multiply(scores[2 * (i % 2)], scores[2 * (i % 2) + 1], a.x, a.y, b.x, b.y);
        multiply(scores[2 * (i % 2)], scores[2 * (i % 2) + 1], a.z, a.w, b.z, b.w);
      }
    }
    if constexpr (!kLoadsBoth) load_values(values, read);
  }

  // The B operand pairs one channel of two adjacent keys, which a byte permutation picks from their runs.
  FUSEDOPS_INLINE void add_values(LaneOutput& output, const LaneScores& weights, const Source&, u32) const {
    u32 a[kLaneKeys / 2];
    pack_fragment<kType>(a, weights);
#pragma unroll
    for (int i = 0; i < kValueRuns * kRun; ++i) {
      const int run = i / kRun, within = i % kRun;
      const auto pair = [&](int first) {
        constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;
        return __byte_perm(word_of(v_[first][run], within / 2), word_of(v_[first + 1][run], within / 2),
                           within % 2 ? kHighHalves : kLowHalves);
      };
      multiply(output[2 * kRun * run + within], output[2 * kRun * run + kRun + within], a[0], a[1], pair(0), pair(2));
    }
  }

 private:
  static_assert(kChunkKeys == 16);
  static constexpr int kRun = Source::kRun, kKeyRuns = kLaneKeyChannels / kRun, kValueRuns = kLaneChannels / kRun / 2;

  // As many as fit the registers together.
  static constexpr int kRunsAtOnce = Config::kHeadDim > 256 ? kKeyRuns / 2 : kKeyRuns;
  static constexpr bool kLoadsBoth = Config::kHeadDim + Config::kValueDim <= 320;

  FUSEDOPS_INLINE static uint4 load(const Source& source, int token, int run, bool wanted) {
    return load_once(source.at(token, run * kRun), wanted && run * kRun < source.channels);
  }

  // A quad holds one run of channels in eight.
  FUSEDOPS_INLINE void load_values(const Source& values, u32 read) {
#pragma unroll
    for (int i = 0; i < kLaneKeys * kValueRuns; ++i) {
      const int key = i / kValueRuns, run = i % kValueRuns;
      v_[key][run] = load(values, lane_key(key), 8 * run + lane_row(), read >> key & 1);
    }
  }

  FUSEDOPS_INLINE static void multiply(float& left, float& right, u32 a0, u32 a1, u32 b0, u32 b1) {
    float sums[4] = {left, right, 0.f, 0.f};
    const u32 a[4] = {a0, 0, a1, 0};
    mma<kType>(sums, a, b0, b1);
    left = sums[0];
    right = sums[1];
  }

  FUSEDOPS_INLINE static u32 word_of(const uint4& run, int index) {
    return index == 0 ? run.x : index == 1 ? run.y : index == 2 ? run.z : run.w;
  }

  uint4 q_[kKeyRuns], v_[kLaneKeys][kValueRuns];
};

// fp32 uses no tensor cores. Each lane takes its own channels of every key. Scores are summed in fp64, since with few
// keys a score's rounding shows whole in the log-sum-exp.
template <>
class DecodeProducts<Dtype::kFloat32> {
 public:
  using Source = Tokens<Dtype::kFloat32>;

  FUSEDOPS_INLINE void load_query(const Source& q) {
    each_channel<kLaneKeyChannels>(q, 0, true, [&](int i, float value) { q_[i] = value; });
  }

  FUSEDOPS_INLINE void score(LaneScores& scores, const Source& keys, const Source&, u32 read) const {
#pragma unroll
    for (int own = 0; own < kLaneKeys; ++own) {
#pragma unroll 2
      for (int owner = 0; owner < kQuad; ++owner) {
        double sums[2] = {};
        each_channel<kLaneKeyChannels>(keys, key_of(owner, own), from(owner, read) >> own & 1,
                                       [&](int i, float value) { sums[i % 2] += double(q_[i]) * value; });
        const float sum = lane_sum<kQuad>(sums[0] + sums[1]);
        if (owner == lane_in_quad()) scores[own] = sum;
      }
    }
  }

  FUSEDOPS_INLINE void add_values(LaneOutput& output, const LaneScores& weights, const Source& values, u32 read) const {
#pragma unroll
    for (int own = 0; own < kLaneKeys; ++own) {
#pragma unroll 2
      for (int owner = 0; owner < kQuad; ++owner) {
        const float weight = from(owner, weights[own]);
        each_channel<kLaneChannels>(values, key_of(owner, own), from(owner, read) >> own & 1,
                                    [&](int i, float value) { output[i] = fmaf(weight, value, output[i]); });
      }
    }
  }

 private:
  FUSEDOPS_INLINE static int key_of(int owner, int i) { return i / 2 * 8 + 2 * owner + i % 2; }

  template <class T>
  FUSEDOPS_INLINE static T from(int owner, T value) {
    return __shfl_sync(kAllLanes, value, owner, kQuad);
  }

  template <int kChannels, class Visit>
  FUSEDOPS_INLINE static void each_channel(const Source& source, int token, bool wanted, Visit visit) {
    using Run = Vector<Dtype::kFloat32, Source::kRun>;
#pragma unroll
    for (int i = 0; i < kChannels; i += Source::kRun) {
      const Run run =
          wanted && lane_channel(i) < source.channels ? Run::load(source.at(token, lane_channel(i)), 0) : Run{};
#pragma unroll
      for (int j = 0; j < Source::kRun; ++j) visit(i + j, run[j]);
    }
  }

  float q_[kLaneKeyChannels];
};

}  // namespace fusedops
