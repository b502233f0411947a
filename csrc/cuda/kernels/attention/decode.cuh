// Attention for a few queries, on every card. The query heads of a group share one tile, so K and V are read once.
//
// Chunks of keys are dealt in rotation to the warps of a tile's blocks, which spreads the live part of a cache evenly
// without the host knowing its length. K and V go straight to registers, 16 bytes a lane, and a key that no row sees is
// not read. Each quad owns one row, and each of its lanes the keys that MaskPlan deals to one word.
#pragma once

#include "attention/partials.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "tiles/fragment.cuh"

namespace fusedops {

using Scalar = Element<Config::kType>;
constexpr int kWarps = Config::kThreads / kWarpSize, kChunkKeys = DecodeParams::kChunkKeys;
constexpr int kLaneKeys = kChunkKeys / kQuad;
constexpr int kRun = 8;  // channels in one load
constexpr int kKeyRuns = Config::kHeadDim / (kQuad * kRun), kValueRuns = Config::kHeadDim / (kTileRows * kRun);

// A product whose lower eight rows are unused.
FUSEDOPS_INLINE void mma_upper(float* sums, u32 a0, u32 a1, u32 b0, u32 b1) {
  float all[4] = {sums[0], sums[1], 0.f, 0.f};
  const u32 a[4] = {a0, 0, a1, 0};
  mma<Config::kType>(all, a, b0, b1);
  sums[0] = all[0];
  sums[1] = all[1];
}

FUSEDOPS_INLINE u32 word_of(const uint4& run, int index) {
  return index == 0 ? run.x : index == 1 ? run.y : index == 2 ? run.z : run.w;
}

class Decoder {
 public:
  // Rows past the tile's last repeat it.
  FUSEDOPS_INLINE Decoder(const AttentionProblem& problem, const RowTile& tile)
      : problem_(problem),
        tile_(tile),
        head_(tile.head(problem, min(lane_row(), tile.count(problem) - 1))),
        query_(tile.query(problem, min(lane_row(), tile.count(problem) - 1))) {
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run)
      q_[run] = load_run(problem.q, head_, query_, run * kQuad + lane_in_quad(), true);
  }

  // Takes every `step`th chunk. The lanes look up 32 of them in the plan at a time.
  FUSEDOPS_INLINE void run(int first, int step) {
    const MaskPlan& plan = problem_.plan;
    const int last_key = problem_.last_visible_key(problem_.whole(), problem_.queries - 1);
    const int end = ceil_div(max(last_key + 1, 0), kChunkKeys);
    for (first += problem_.first_visible_key(problem_.whole(), 0) / kChunkKeys; first < end;
         first += kWarpSize * step) {
      const int own = first + lane_index() * step;
      bool live = own < end;
      if (Config::kPlanned && live) {
        live = plan.blocks_of(plan.matrix_of(tile_.sample, 0), 0)[own * kChunkKeys / MaskPlan::kBlockKeys] &
               MaskPlan::kSomeVisible;
      }
      for (u32 pending = __ballot_sync(kAllLanes, live); pending != 0; pending &= pending - 1) {
        absorb((first + (__ffs(pending) - 1) * step) * kChunkKeys);
      }
    }
  }

  FUSEDOPS_INLINE void keep(float* tile) const {
    const float sum = lane_sum<kQuad>(sum_);
#pragma unroll
    for (int i = 0; i < kValueRuns * kRun * 2; ++i) {
      const int run = i / (2 * kRun), within = i / 2 % kRun;
      const int channel = (run * kTileRows + 2 * lane_in_quad() + i % 2) * kRun + within;
      if (channel < problem_.head_dim)
        Partial{output_[run][within][i % 2], largest_, sum}.keep(problem_, tile, lane_row(), channel);
    }
  }

 private:
  FUSEDOPS_INLINE static int lane_key(int i) { return i / 2 * 8 + 2 * lane_in_quad() + i % 2; }

  FUSEDOPS_INLINE uint4 load_run(const Strided& tensor, int head, int token, int run, bool wanted) const {
    const Scalar* row = static_cast<const Scalar*>(tensor.data) + tensor.offset(tile_.sample, head, token);
    return load_once(row + run * kRun, wanted && run * kRun < problem_.head_dim);
  }

  // A bit for each of this lane's keys that its row sees.
  FUSEDOPS_INLINE u32 visible_keys(int first_key) const {
    const MaskPlan& plan = problem_.plan;
    const int lowest = problem_.first_visible_key(problem_.whole(), query_) - first_key;
    const int highest = problem_.last_visible_key(problem_.whole(), query_) - first_key;
    u32 visible = 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) visible |= u32(lane_key(i) >= lowest && lane_key(i) <= highest) << i;
    if constexpr (Config::kPlanned) {
      const u32* words = plan.bits_of(plan.matrix_of(tile_.sample, 0), query_);
      visible &= words[MaskPlan::word_of(first_key) + lane_in_quad()] >> MaskPlan::bit_of(first_key);
    }
    return visible;
  }

  template <Dtype kType>
  FUSEDOPS_INLINE float bias_at(const Strided& bias, int key) const {
    if constexpr (kType == Dtype::kNone) return 0.f;
    return to_float<kType>(
        static_cast<const Element<kType>*>(bias.data)[bias.offset(tile_.sample, head_, query_, key)]);
  }

  FUSEDOPS_INLINE float final_score(float product, int key) const {
    float score = product * problem_.scale;
    if constexpr (Config::kSoftcap) score = problem_.softcap * fast_tanh(__fdividef(score, problem_.softcap));
    return score + bias_at<Config::kBias0>(problem_.biases[0], key) + bias_at<Config::kBias1>(problem_.biases[1], key);
  }

  FUSEDOPS_INLINE void absorb(int first_key) {
    const u32 visible = visible_keys(first_key);
    u32 read = visible;
#pragma unroll
    for (int step = kQuad; step < kWarpSize; step *= 2) read |= __shfl_xor_sync(kAllLanes, read, step);
    if (!__any_sync(kAllLanes, read != 0)) return;

    // As the B operand, a quad holds one key of each eight, and of each value one run of channels in eight.
    const u32 quad_read = __shfl_sync(kAllLanes, read, lane_row() / 2) >> lane_row() % 2;
    uint4 k[kChunkKeys / 8][kKeyRuns], v[kLaneKeys][kValueRuns];
#pragma unroll
    for (int i = 0; i < kChunkKeys / 8 * kKeyRuns; ++i) {
      const int eight = i / kKeyRuns, run = i % kKeyRuns;
      k[eight][run] = load_run(problem_.k, tile_.kv_head, first_key + 8 * eight + lane_row(),
                               run * kQuad + lane_in_quad(), quad_read >> 2 * eight & 1);
    }
    const auto load_values = [&] {
#pragma unroll
      for (int i = 0; i < kLaneKeys * kValueRuns; ++i) {
        const int key = i / kValueRuns, run = i % kValueRuns;
        v[key][run] = load_run(problem_.v, tile_.kv_head, first_key + lane_key(key), run * kTileRows + lane_row(),
                               read >> key & 1);
      }
    };
    constexpr bool kBothFit = Config::kHeadDim <= 128;  // in registers
    if constexpr (kBothFit) load_values();

    float scores[kLaneKeys] = {};
#pragma unroll
    for (int i = 0; i < kChunkKeys / 8 * kKeyRuns; ++i) {
      const int eight = i % (kChunkKeys / 8), run = i / (kChunkKeys / 8);
      mma_upper(scores + 2 * eight, q_[run].x, q_[run].y, k[eight][run].x, k[eight][run].y);
      mma_upper(scores + 2 * eight, q_[run].z, q_[run].w, k[eight][run].z, k[eight][run].w);
    }
    if constexpr (!kBothFit) load_values();
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      scores[i] = visible >> i & 1 ? final_score(scores[i], first_key + lane_key(i)) : negative_infinity();
    }
    weigh(scores);
    add_values(scores, v);
  }

  // Turns scores into weights relative to the largest score so far, and brings the sums so far to that scale.
  FUSEDOPS_INLINE void weigh(float (&scores)[kLaneKeys]) {
    float largest = largest_;
#pragma unroll
    for (const float score : scores) largest = fmaxf(largest, score);
    largest = lane_max<kQuad>(largest);
    const float base = largest == negative_infinity() ? 0.f : largest, shrink = fast_exp2((largest_ - base) * kLog2E);
    largest_ = largest;
    sum_ *= shrink;
#pragma unroll
    for (float& score : scores) sum_ += score = fast_exp2((score - base) * kLog2E);
#pragma unroll
    for (int i = 0; i < kValueRuns * kRun * 2; ++i) output_[i / (2 * kRun)][i / 2 % kRun][i % 2] *= shrink;
  }

  // The B operand pairs one channel of two adjacent keys, which a byte permutation picks from their runs.
  FUSEDOPS_INLINE void add_values(const float (&weights)[kLaneKeys], const uint4 (&v)[kLaneKeys][kValueRuns]) {
    u32 a[kLaneKeys / 2];
    pack_fragment<Config::kType>(a, weights);
#pragma unroll
    for (int key = 0; key < kLaneKeys; key += 4) {
#pragma unroll
      for (int i = 0; i < kValueRuns * kRun; ++i) {
        const int run = i / kRun, within = i % kRun;
        const auto pair = [&](int first) {
          constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;
          return __byte_perm(word_of(v[first][run], within / 2), word_of(v[first + 1][run], within / 2),
                             within % 2 ? kHighHalves : kLowHalves);
        };
        mma_upper(output_[run][within], a[key / 2], a[key / 2 + 1], pair(key), pair(key + 2));
      }
    }
  }

  const AttentionProblem& problem_;
  const RowTile tile_;
  const int head_, query_;
  uint4 q_[kKeyRuns];
  float output_[kValueRuns][kRun][2] = {};
  float largest_ = negative_infinity(), sum_ = 0.f;  // the sum is this lane's share
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, 2)
    fusedops_attention_decode(const __grid_constant__ DecodeParams params) {
  wait_for_previous_kernel();
  const AttentionProblem& problem = params.problem;
  const RowTile tile(params, blockIdx.x / params.splits);
  const int warp = threadIdx.x / kWarpSize, tile_words = kTileRows * Partial::row_words(problem);
  __shared__ float shares[kWarps * kTileRows * (Config::kHeadDim + 2)];

  Decoder decoder(problem, tile);
  decoder.run(warp * params.splits + blockIdx.x % params.splits, kWarps * params.splits);
  decoder.keep(shares + warp * tile_words);
  __syncthreads();

  for (int i = threadIdx.x; i < tile.count(problem) * problem.head_dim; i += Config::kThreads) {
    const int row = i / problem.head_dim, channel = i % problem.head_dim;
    const Partial merged = Partial::merge(problem, shares, kWarps, row, channel);
    if (params.splits == 1) {
      merged.finish(problem, tile, row, channel);
    } else {
      merged.keep(problem, params.partials + Index(blockIdx.x) * tile_words, row, channel);
    }
  }
}

}  // namespace fusedops
