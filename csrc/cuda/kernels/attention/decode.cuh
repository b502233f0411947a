// Attention for a few queries, on every card. The query heads of a group share one tile, so K and V are read once.
//
// Chunks of keys are dealt in rotation to the warps of a tile's blocks, which spreads the live part of a cache evenly
// without the host knowing its length.
#pragma once

#include "attention/cluster_merge.cuh"
#include "attention/decode_products.cuh"
#include "attention/place.cuh"
#include "attention/score_hook.cuh"
#include "attention/sink.cuh"

namespace fusedops {

constexpr int kWarps = Config::kThreads / kWarpSize;

class Decoder {
 public:
  // Rows past the tile's last repeat it.
  FUSEDOPS_INLINE Decoder(const AttentionProblem& problem, const RowTile& tile)
      : problem_(problem),
        tile_(tile),
        head_(tile.head(problem, min(lane_row(), tile.count(problem) - 1))),
        query_(tile.query(min(lane_row(), tile.count(problem) - 1))) {}

  // Asks L2 for the first chunks of `run`. That needs no wait, since L2 also takes the previous kernel's writes.
  FUSEDOPS_INLINE void prefetch(int first, int step) const {
    constexpr int kChunks = 2, kAskedBytes = 64;
    const Strided& tensor = lane_index() < kChunkKeys ? problem_.k : problem_.v;
    const int channels = lane_index() < kChunkKeys ? problem_.head_dim : problem_.value_dim;
    first += problem_.first_visible_key(tile_.sequence, 0) / kChunkKeys;
#pragma unroll 1
    for (int i = 0; i < kChunks; ++i) {
      const int key = (first + i * step) * kChunkKeys + lane_index() % kChunkKeys;
      if (key >= problem_.keys) return;
      const Tokens<Config::kType> tokens(tensor, channels, place_of(key));
#pragma unroll
      for (int channel = 0; channel < greater(Config::kHeadDim, Config::kValueDim);
           channel += kAskedBytes / size_of(Config::kType)) {
        if (channel < channels) prefetch_to_l2(tokens.at(0, channel));
      }
    }
  }

  // Takes every `step`th chunk. The lanes look up 32 of them at a time, in the plan and among the pages.
  FUSEDOPS_INLINE void run(int first, int step) {
    products_.load_query({problem_.q, problem_.head_dim, {tile_.sequence.first_query + query_, head_, tile_.sample}});
    if (Config::kSinks != Dtype::kNone && first == 0) {
      const Sink sink = Sink::of(problem_, tile_.sample, head_);
      largest_ = sink.score;
      sum_ = lane_in_quad() == 0 ? sink.weight() : 0.f;
    }
    const int last_key = problem_.last_visible_key(tile_.sequence, tile_.sequence.queries - 1);
    const int end = ceil_div(max(last_key + 1, 0), kChunkKeys);
    for (first += problem_.first_visible_key(tile_.sequence, 0) / kChunkKeys; first < end; first += kWarpSize * step) {
      const int own = first + lane_index() * step;
      const Place paged = kPaged && own < end ? place_of(own * kChunkKeys) : Place{};
      for (u32 pending = __ballot_sync(kAllLanes, own < end && may_see(own * kChunkKeys)); pending != 0;
           pending &= pending - 1) {
        const int lane = __ffs(pending) - 1, first_key = (first + lane * step) * kChunkKeys;
        const auto of_lane = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
        absorb(first_key,
               kPaged ? Place{of_lane(paged.token), tile_.kv_head, of_lane(paged.sample)} : place_of(first_key));
      }
    }
  }

  FUSEDOPS_INLINE void keep(float* tile) const {
    const float sum = lane_sum<kQuad>(sum_);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      if (lane_channel(i) < problem_.value_dim)
        Partial{output_[i], largest_, sum}.keep(problem_, tile, lane_row(), lane_channel(i));
    }
  }

 private:
  FUSEDOPS_INLINE Place place_of(int key) const {
    return key_value_place(problem_, tile_.sequence, tile_.sample, tile_.kv_head, key);
  }

  FUSEDOPS_INLINE const u32* plan_words(int first_key) const {
    return problem_.plan.bits_of(problem_.plan.matrix_of(tile_.sample, head_), query_) + MaskPlan::word_of(first_key);
  }

  FUSEDOPS_INLINE bool may_see(int first_key) const {
    if constexpr (!Config::kPlanned) return true;
    const MaskPlan& plan = problem_.plan;
    if (plan.heads > 1) return true;  // the rows have flags of their own
    prefetch_to_l1(plan_words(first_key));
    return plan.blocks_of(plan.matrix_of(tile_.sample, 0), 0)[first_key / MaskPlan::kBlockKeys] &
           MaskPlan::kSomeVisible;
  }

  // A bit for each of this lane's keys that its row sees.
  FUSEDOPS_INLINE u32 visible_keys(int first_key) const {
    const int lowest = problem_.first_visible_key(tile_.sequence, query_) - first_key;
    const int highest = problem_.last_visible_key(tile_.sequence, query_) - first_key;
    u32 visible = 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) visible |= u32(lane_key(i) >= lowest && lane_key(i) <= highest) << i;
    if constexpr (Config::kPlanned) visible &= plan_words(first_key)[lane_in_quad()] >> MaskPlan::bit_of(first_key);
    return visible;
  }

  // Of a chunk's scores. A hidden key may lie past the end, so its bias is not read.
  struct Layout {
    int sample, head, query, first_key;
    int diagonal;  // the key that lines up with the query
    u32 visible;

    template <Dtype kType>
    FUSEDOPS_INLINE void add_bias(const AttentionProblem&, const Strided& bias, LaneScores& scores) const {
      const auto* entries = static_cast<const Element<kType>*>(bias.data);
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        if (visible >> i & 1)
          scores[i] += to_float<kType>(entries[bias.offset(sample, head, query, first_key + lane_key(i))]);
      }
    }

    FUSEDOPS_INLINE void add_alibi(const AttentionProblem& problem, LaneScores& scores) const {
      const float slope = static_cast<const float*>(problem.alibi.data)[problem.alibi.offset(sample, head)];
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) scores[i] -= slope * abs(first_key + lane_key(i) - diagonal);
    }

    FUSEDOPS_INLINE void hide(const AttentionProblem&, LaneScores& scores) const {
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) scores[i] = visible >> i & 1 ? scores[i] : negative_infinity();
    }
  };

  FUSEDOPS_INLINE void absorb(int first_key, Place place) {
    const u32 visible = visible_keys(first_key);
    u32 read = visible;
#pragma unroll
    for (int step = kQuad; step < kWarpSize; step *= 2) read |= __shfl_xor_sync(kAllLanes, read, step);
    if (!__any_sync(kAllLanes, read != 0)) return;

    const Tokens<Config::kType> keys(problem_.k, problem_.head_dim, place),
        values(problem_.v, problem_.value_dim, place);
    const int diagonal = query_ + tile_.sequence.keys - tile_.sequence.queries;
    LaneScores scores = {};
    products_.score(scores, keys, values, read);
    ScoreHook::apply(problem_, scores, Layout{tile_.sample, head_, query_, first_key, diagonal, visible});
    weigh(scores);
    products_.add_values(output_, scores, values, read);
  }

  // Turns scores into weights relative to the largest score so far, and brings the sums so far to that scale.
  FUSEDOPS_INLINE void weigh(LaneScores& scores) {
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
    for (float& value : output_) value *= shrink;
  }

  const AttentionProblem& problem_;
  const RowTile tile_;
  const int head_, query_;
  DecodeProducts<Config::kType> products_;
  LaneOutput output_ = {};
  float largest_ = negative_infinity(), sum_ = 0.f;  // the sum is this lane's share
};

// Packed rows past the last offset belong to no tile, so the grid's warps share them out.
FUSEDOPS_INLINE void clear_spare_rows(const AttentionProblem& problem) {
  const int first = problem.first_query_of(problem.batch);
  const Index rows = Index(problem.queries - first) * problem.heads;
  for (Index row = Index(blockIdx.x) * kWarps + threadIdx.x / kWarpSize; row < rows; row += Index(gridDim.x) * kWarps) {
    const Place place = {first + int(row / problem.heads), int(row % problem.heads)};
    auto* out = static_cast<Element<Config::kType>*>(problem.out.data) + place.offset_in(problem.out);
    for (int channel = lane_index(); channel < problem.value_dim; channel += kWarpSize)
      out[channel] = from_float<Config::kType>(0.f);
    if (lane_index() == 0 && problem.lse.data != nullptr)
      static_cast<float*>(problem.lse.data)[place.offset_in(problem.lse)] = negative_infinity();
  }
}

// Blackwell needs a few more registers than two blocks on an SM would leave it.
extern "C" __global__ void __launch_bounds__(Config::kThreads, kArch >= 100 ? 1 : Config::kResidentBlocks)
    fusedops_attention_decode(const __grid_constant__ DecodeParams params) {
  const AttentionProblem& problem = params.problem;
  if constexpr (Config::kPacked) wait_for_previous_kernel();
  const RowTile tile(params, blockIdx.x / params.splits);
  if constexpr (Config::kPacked) {
    clear_spare_rows(problem);
    if (tile.count(problem) <= 0) return;
  }
  const int warp = threadIdx.x / kWarpSize, tile_words = kTileRows * Partial::row_words(problem);
  __shared__ float shares[kWarps * kTileRows * (Config::kValueDim + 2)];

  Decoder decoder(problem, tile);
  const ClusterMerge cluster(params);
  if (cluster.is_used()) announce_start();
  const int first_chunk = warp * params.splits + blockIdx.x % params.splits, chunk_step = kWarps * params.splits;
  if constexpr (!Config::kPacked) {
    decoder.prefetch(first_chunk, chunk_step);
    wait_for_previous_kernel();
  }
  decoder.run(first_chunk, chunk_step);
  decoder.keep(shares + warp * tile_words);
  __syncthreads();
  if (cluster.is_used()) wait_for_cluster_to_start();

  for (int i = threadIdx.x; i < tile.count(problem) * problem.value_dim; i += Config::kThreads) {
    const int row = i / problem.value_dim, channel = i % problem.value_dim;
    const Partial merged = Partial::merge(problem, shares, kWarps, row, channel);
    if (params.splits == 1) {
      merged.finish(problem, tile, row, channel);
    } else if (cluster.is_used()) {
      cluster.send(merged, row, channel);
    } else {
      merged.keep(problem, params.partials + Index(blockIdx.x) * tile_words, row, channel);
    }
  }
  if (cluster.is_used()) cluster.finish(tile);
}

}  // namespace fusedops
