// The online softmax over 16 queries.
#pragma once

#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "attention/sink.cuh"

namespace fusedops {

class OnlineSoftmax {
 public:
  FUSEDOPS_INLINE void start_from(const AttentionProblem& problem, Sink sink) {
    if constexpr (Config::kSinks == Dtype::kNone) return;
    if constexpr (!Config::kScalesFirst) sink.score *= fast_reciprocal(problem.scale);
    fill(largest_, sink.score);
    fill(sum_, lane_in_quad() == 0 ? sink.weight() : 0.f);
  }

  // Turns scores into weights relative to the largest score so far.
  FUSEDOPS_INLINE void absorb(const AttentionProblem& problem, Scores& scores) {
    const float to_exponent = Config::kScalesFirst ? kLog2E : problem.scale * kLog2E;
    float base[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < kCount; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      const float largest = fmaxf(largest_[half], lane_max<kQuad>(fmaxf(even, odd)));
      base[half] = largest == negative_infinity() ? 0.f : largest;
      shrink_[half] = fast_exp2((largest_[half] - base[half]) * to_exponent);
      largest_[half] = largest;
    }

    // One fused multiply-add a score is enough while the rounding of `base * to_exponent` is far below a weight's.
    constexpr float kLargestFusedBase = 1024.f;
    if (Config::kScalesFirst ||
        __any_sync(kAllLanes, fmaxf(fabsf(base[0]), fabsf(base[1])) * to_exponent > kLargestFusedBase)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= base[half_of(i)];
      base[0] = base[1] = 0.f;
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float offset = -base[half] * to_exponent;
      float even = sum_[half] * shrink_[half], odd = 0.f;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        even += scores[i] = fast_exp2(fmaf(scores[i], to_exponent, offset));
        odd += scores[i + 1] = fast_exp2(fmaf(scores[i + 1], to_exponent, offset));
      }
      sum_[half] = even + odd;
    }
  }

  // Brings the output so far to the scale of the latest weights.
  FUSEDOPS_INLINE void rescale(Output& output) const {
#pragma unroll
    for (int i = 0; i < Config::kValueDim / 2; ++i) output[i] *= shrink_[half_of(i)];
  }

  // Turns the output into the result, and stores the log-sum-exp.
  FUSEDOPS_INLINE void finish(const AttentionProblem& problem, const WorkTile& work, int first_query,
                              Output& output) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = lane_sum<kQuad>(sum_[half]);
      const float inverse = sum == 0.f ? 0.f : fast_reciprocal(sum) * (Config::kDropout ? problem.dropout.scale : 1.f);
#pragma unroll
      for (int i = 2 * half; i < Config::kValueDim / 2; i += 4) {
        output[i] *= inverse;
        output[i + 1] *= inverse;
      }
      if (Config::kEmptyRows && sum == 0.f) load_empty_row(problem, work, half, output);
      store_log_sum(problem, work, first_query + lane_row() + 8 * half, half, sum);
    }
  }

 private:
  static constexpr int kCount = Config::kTileK / 2;

  FUSEDOPS_INLINE static void load_empty_row(const AttentionProblem& problem, const WorkTile& work, int half,
                                             Output& output) {
    if (Config::kPacked && work.sample == problem.batch) return;  // the rows past the last offset stay zeros
    const float* row = static_cast<const float*>(problem.empty_rows.data) +
                       problem.empty_rows.offset(work.sample, kv_head_of(problem, work.head));
#pragma unroll
    for (int i = 0; i < Config::kValueDim / 2; ++i) {
      const int column = 2 * lane_in_quad() + column_of(i);
      if (half_of(i) == half && column < problem.value_dim) output[i] = row[column];
    }
  }

  FUSEDOPS_INLINE void store_log_sum(const AttentionProblem& problem, const WorkTile& work, int query, int half,
                                     float sum) const {
    const bool is_wanted = problem.log_sums.data != nullptr || problem.lse.data != nullptr;
    if (!is_wanted || lane_in_quad() != 0 || query >= work.sequence.queries) return;
    const float terms[2] = {Config::kScalesFirst ? largest_[half] : largest_[half] * problem.scale,
                            Config::kType == Dtype::kFloat32 ? logf(sum) : __logf(sum)};
    const Place place = {work.sequence.first_query + query, work.head, work.sample};
    if (problem.log_sums.data != nullptr)
      Vector<Dtype::kFloat32, 2>::round(terms).store(problem.log_sums.data, place.offset_in(problem.log_sums));
    if (problem.lse.data != nullptr)
      static_cast<float*>(problem.lse.data)[place.offset_in(problem.lse)] = terms[0] + terms[1];
  }

  float largest_[2] = {negative_infinity(), negative_infinity()};
  float sum_[2] = {};  // this lane's share of its rows' sums
  float shrink_[2];
};

}  // namespace fusedops
