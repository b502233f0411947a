// Attention's backward on mma.sync, for every card and type. A block owns a tile of tokens and walks over the other
// side's, so nothing is summed atomically: one pass makes dq, and a transposed one dk and dv.
//
// Both passes have the same form, with own = (q, d_out) and streamed = (k, v), or the other way round:
//
//   scores = own[0] . streamed[0]^T        results[0] += d_scores . streamed[0]
//   d_weights = own[1] . streamed[1]^T     results[1] += weights . streamed[1]      (transposed only)
//
// Large heads leave no registers for both results, so each then has a pass of its own.
//
// A pass with neither result comes first in fp32. It corrects delta by the sum of each query's d_scores, which should
// be zero: the rounding of out . d_out does not cancel that of d_weights where one key has all the weight.
#pragma once

#include "attention/products.cuh"
#include "attention_backward/weights.cuh"
#include "ptx/launch.cuh"

namespace fusedops {

static_assert(kBlocks == 1);
constexpr bool kCorrects = !Config::kMakesFirst && !Config::kMakesSecond;
using Product = Products<Config::kType>;

extern "C" __global__ void __launch_bounds__(Config::kThreads, 2)
    fusedops_attention_backward_ampere(const __grid_constant__ BackwardParams params) {
  wait_for_previous_kernel();
  const AttentionProblem& problem = params.common.problem;
  const WorkTile work = work_tile(params.common, blockIdx.x);
  if (work.is_spare()) return;

  const Sequence& sequence = work.sequence;
  const int warp_row = threadIdx.x / kWarpSize * kFragmentRows;
  const auto own = [](int i) { return QueryTile{shared_address(dynamic_shared) + i * QueryTile::kBytes}; };
  const auto streamed = [&](int stage, int i) {
    return KeyValueTile{own(2).base + (2 * stage + i) * KeyValueTile::kBytes};
  };
  const auto fetch = [&](int stage, Step step) {
    if (!step.tile.exists()) return;
    const Place place = streamed_place(problem, work, step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      stream_in(streamed(stage, i), params.streamed[i], place, sequence.keys - step.tile.first_key(), problem.head_dim);
    }
  };

  Steps steps(params, work);
  Step step = steps.next(problem, work);
#pragma unroll
  for (int i = 0; i < 2 && step.tile.exists(); ++i) {
    stream_in(own(i), params.own[i], own_place(work), sequence.queries - work.first_query, problem.head_dim);
  }
  fetch(0, step);

  Output first[1] = {}, second[1] = {};
  float excess[2] = {};
  for (int stage = 0; step.tile.exists(); stage = (stage + 1) % Config::kStages) {
    const float* terms = params.terms.fields + first_term(params, work, step) + (Config::kTransposed ? 0 : warp_row);
    ScoreGradients rules(problem, work, work.first_query + warp_row, step, terms, params.terms.queries());
    rules.draw();
    step = steps.next(problem, work);
    wait_for_copies();  // this stage has landed, and nobody still reads the other
    if constexpr (Config::kStages == 2) fetch(1 - stage, step);

    Scores scores[1], gradients[1], slopes;
    Product::score(scores, own(0), streamed(stage, 0));
    rules.weigh(scores[0], slopes);
    if constexpr (Config::kMakesFirst || kCorrects) {
      Product::score(gradients, own(1), streamed(stage, 1));
      rules.centre(gradients[0]);
      multiply(gradients[0], scores[0]);
#pragma unroll
      for (int i = 0; kCorrects && i < Config::kTileK / 2; ++i) excess[half_of(i)] += gradients[0][i];
      if constexpr (Config::kBiasGradient) rules.store(params.d_scores, gradients[0]);  // a bias follows the softcap
      if constexpr (ScoreHook::kHasSlopes) multiply(gradients[0], slopes);
      if constexpr (Config::kMakesFirst) Product::weigh(first, gradients, streamed(stage, 0));
    }
    rules.drop(scores[0]);
    if constexpr (Config::kMakesSecond) Product::weigh(second, scores, streamed(stage, 1));

    if constexpr (Config::kStages == 1) {
      __syncthreads();
      fetch(0, step);
    }
  }

#pragma unroll
  for (int half = 0; kCorrects && half < 2; ++half) {
    float* deltas = params.terms.fields + QueryTerms::kDelta * params.terms.queries() + first_term(params, work, step);
    const float sum = lane_sum<kQuad>(excess[half]);
    __syncwarp();
    if (lane_in_quad() == 0) deltas[warp_row + lane_row() + 8 * half] += sum;
  }
  const int row = work.first_query + warp_row;
  if (Config::kMakesFirst) store_scaled(params.results[0], work, row, problem.head_dim, first[0], problem.scale);
  if (Config::kMakesSecond) {
    store_scaled(params.results[1], work, row, problem.head_dim, second[0], problem.dropout.scale);
  }
}

}  // namespace fusedops
