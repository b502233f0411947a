// Attention's backward on mma.sync, for every card and type. A block owns a tile of tokens and walks over the other
// side's, so nothing is summed atomically: one pass makes dq, and a transposed one dk and dv.
//
// Both passes have the same form, with own = (q, d_out) and streamed = (k, v), or the other way round:
//
//   scores = own[0] . streamed[0]^T        results[0] += d_scores . streamed[0]
//   d_weights = own[1] . streamed[1]^T     results[1] += weights . streamed[1]      (transposed only)
//
// Large heads leave no registers for both results, so each then has a pass of its own, or one for each half.
//
// A pass with neither result comes first in fp32. It corrects delta by the sum of each query's d_scores, which should
// be zero: the rounding of out . d_out does not cancel that of d_weights where one key has all the weight.
#pragma once

#include "attention/products.cuh"
#include "attention_backward/delta.cuh"
#include "attention_backward/weights.cuh"
#include "ptx/launch.cuh"

namespace fusedops {

static_assert(kBlocks == 1);
constexpr bool kCorrects = !Config::kMakesFirst && !Config::kMakesSecond;
using Product = Products<Config::kType>;

// The operands and the result of one index in the two lines above.
template <int kDim>
struct Side {
  static constexpr int kResultDim = kDim > kMaxResultDim ? kDim / 2 : kDim;
  using Own = TokenTile<Config::kTileQ, kDim>;
  using Streamed = TokenTile<Config::kTileK, kDim>;
  static constexpr int kBytes = Own::kBytes + Config::kStages * Streamed::kBytes;

  u32 base;
  int part;

  FUSEDOPS_INLINE int first_channel() const { return kResultDim < kDim ? part * kResultDim : 0; }
  FUSEDOPS_INLINE Own own() const { return {base}; }
  FUSEDOPS_INLINE Streamed streamed(int stage) const { return {base + Own::kBytes + stage * Streamed::kBytes}; }

  // From the result's first channel on, which lies a whole number of the swizzle's periods in.
  FUSEDOPS_INLINE Streamed weighed(int stage) const {
    return {streamed(stage).base + first_channel() * size_of(Config::kType)};
  }
};

// With a sink the keys' weights sum to less than one, and only that share of delta is in the excess.
FUSEDOPS_INLINE void correct_delta(const BackwardParams& params, const WorkTile& work, float* terms, int row,
                                   float excess, float weight) {
  float& delta = terms[QueryTerms::kDelta * params.terms.queries() + row];
  const bool is_empty = terms[QueryTerms::kExponent * params.terms.queries() + row] == -negative_infinity();
  const float share = params.common.problem.sinks.data != nullptr ? weight : 1.f;
  delta = settle_delta(params, work, work.first_query + row, fmaf(delta, share, excess), is_empty);
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 2)
    fusedops_attention_backward_ampere(const __grid_constant__ BackwardParams params) {
  wait_for_previous_kernel();
  const AttentionProblem& problem = params.common.problem;
  const WorkTile work = work_tile(params.common, blockIdx.x);
  if (work.is_spare()) return;

  const Sequence& sequence = work.sequence;
  const int warp_row = threadIdx.x / kWarpSize * kFragmentRows;
  const Side<Config::kHeadDim> scoring = {shared_address(dynamic_shared), params.part};
  const Side<Config::kValueDim> valuing = {scoring.base + scoring.kBytes, params.part};
  const auto fetch = [&](int stage, Step step) {
    if (!step.tile.exists()) return;
    const Place place = streamed_place(problem, work, step);
    const int count = sequence.keys - step.tile.first_key();
    stream_in(scoring.streamed(stage), params.streamed[0], place, count, problem.head_dim);
    stream_in(valuing.streamed(stage), params.streamed[1], place, count, problem.value_dim);
  };

  Steps steps(params, work);
  Step step = steps.next(problem, work);
  if (step.tile.exists()) {
    const int count = sequence.queries - work.first_query;
    stream_in(scoring.own(), params.own[0], work.query_place(), count, problem.head_dim);
    stream_in(valuing.own(), params.own[1], work.query_place(), count, problem.value_dim);
  }
  fetch(0, step);

  Fragment<scoring.kResultDim> first[1] = {};
  Fragment<valuing.kResultDim> second[1] = {};
  float excess[2] = {}, weight[2] = {};
  for (int stage = 0; step.tile.exists(); stage = (stage + 1) % Config::kStages) {
    const float* terms = params.terms.fields + first_term(params, work, step) + (Config::kTransposed ? 0 : warp_row);
    ScoreGradients rules(problem, work, work.first_query + warp_row, step, terms, params.terms.queries());
    rules.draw();
    step = steps.next(problem, work);
    wait_for_copies();  // this stage has landed, and nobody still reads the other
    if constexpr (Config::kStages == 2) fetch(1 - stage, step);

    Scores scores[1], gradients[1], slopes;
    Product::score(scores, scoring.own(), scoring.streamed(stage));
    rules.weigh(scores[0], slopes);
    if constexpr (Config::kMakesFirst || kCorrects) {
      Product::score(gradients, valuing.own(), valuing.streamed(stage));
      rules.centre(gradients[0]);
      multiply(gradients[0], scores[0]);
#pragma unroll
      for (int i = 0; kCorrects && i < Config::kTileK / 2; ++i) {
        excess[half_of(i)] += gradients[0][i];
        weight[half_of(i)] += scores[0][i];
      }
      if constexpr (Config::kBiasGradient) rules.store(params.d_scores, gradients[0]);  // a bias follows the softcap
      if constexpr (ScoreHook::kHasSlopes) multiply(gradients[0], slopes);
      if constexpr (Config::kMakesFirst) Product::weigh(first, gradients, scoring.weighed(stage));
    }
    rules.drop(scores[0]);
    if constexpr (Config::kMakesSecond) Product::weigh(second, scores, valuing.weighed(stage));

    if constexpr (Config::kStages == 1) {
      __syncthreads();
      fetch(0, step);
    }
  }

#pragma unroll
  for (int half = 0; kCorrects && half < 2; ++half) {
    float* terms = params.terms.fields + first_term(params, work, step);
    const float sums[2] = {lane_sum<kQuad>(excess[half]), lane_sum<kQuad>(weight[half])};
    __syncwarp();
    if (lane_in_quad() == 0) correct_delta(params, work, terms, warp_row + lane_row() + 8 * half, sums[0], sums[1]);
  }
  const int row = work.first_query + warp_row;
  if (Config::kMakesFirst) {
    store_scaled(params.results[0], work, row, problem.head_dim, first[0], problem.scale, scoring.first_channel());
  }
  if (Config::kMakesSecond) {
    store_scaled(params.results[1], work, row, problem.value_dim, second[0], problem.dropout.scale,
                 valuing.first_channel());
  }
}

}  // namespace fusedops
