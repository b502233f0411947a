// What happens to a fragment of q.k before the softmax: softcap, biases and masks.
#pragma once

#include "attention/schedule.cuh"
#include "tiles/fragment.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Scores = Fragment<Config::kTileK>;

// Serves the 16 queries from `first_query` on.
class ScoreRules {
 public:
  // One bit for each score of a lane's upper and lower row, in the order of MaskPlan::bit_of.
  struct Bits {
    u32 rows[2];
  };

  ScoreRules() = default;

  FUSEDOPS_INLINE ScoreRules(const WorkTile& work, int first_query)
      : sample_(work.sample), head_(work.head), first_query_(first_query), sequence_(work.sequence) {}

  // Called before the product, which then hides the loads' latency.
  FUSEDOPS_INLINE Bits load_plan_bits(const AttentionProblem& problem, KeyTile keys) const {
    Bits bits = {{~0u, ~0u}};
    if (keys.plan_hides_some()) {
      const Index matrix = problem.plan.matrix_of(sample_, head_);
      const int word = keys.first_key() / MaskPlan::kBlockKeys * MaskPlan::kBlockWords + lane_in_quad();
#pragma unroll
      for (int half = 0; half < 2; ++half) bits.rows[half] = __ldg(problem.plan.bits_of(matrix, query(half)) + word);
    }
    return bits;
  }

  FUSEDOPS_INLINE void apply(const AttentionProblem& problem, Scores& scores, KeyTile keys, Bits plan_bits) const {
    const int first_key = keys.first_key();
    if constexpr (Config::kScalesFirst) scale(problem, scores);
    if constexpr (Config::kBias0 != Dtype::kNone)
      add_bias<Config::kBias0>(problem, problem.biases[0], scores, first_key);
    if constexpr (Config::kBias1 != Dtype::kNone)
      add_bias<Config::kBias1>(problem, problem.biases[1], scores, first_key);

    const bool band_hides_some = first_key < problem.first_visible_key(sequence_, first_query_ + kFragmentRows - 1) ||
                                 first_key + Config::kTileK - 1 > problem.last_visible_key(sequence_, first_query_);
    if (band_hides_some || keys.plan_hides_some()) hide(problem, scores, first_key, plan_bits);
  }

 private:
  static constexpr int kCount = Config::kTileK / 2;

  FUSEDOPS_INLINE int query(int half) const { return first_query_ + lane_row() + 8 * half; }

  FUSEDOPS_INLINE static void scale(const AttentionProblem& problem, Scores& scores) {
    const float factor = Config::kSoftcap ? __fdividef(problem.scale, problem.softcap) : problem.scale;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] *= factor;
      if constexpr (Config::kSoftcap) {
        scores[i] = problem.softcap * (Config::kType == Dtype::kFloat32 ? tanhf(scores[i]) : fast_tanh(scores[i]));
      }
    }
  }

  // Positions past either end read the last entry instead. Their scores are hidden or never stored.
  template <Dtype kType>
  FUSEDOPS_INLINE void add_bias(const AttentionProblem& problem, const Strided& bias, Scores& scores,
                                int first_key) const {
    const auto place = [&](int token, int count) {
      return Config::kPacked ? problem.position_of(sequence_, min(token, count - 1)) : min(token, count - 1);
    };
    const int lane_key = first_key + 2 * lane_in_quad();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* row = static_cast<const Element<kType>*>(bias.data) +
                        bias.offset(sample_, head_, place(query(half), sequence_.queries));
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        const int key = lane_key + column_of(i);
        if constexpr (Config::kBiasInPairs) {
          const auto pair = Vector<kType, 2>::load(row, min(key, sequence_.keys - 2));
          scores[i] += pair[0];
          scores[i + 1] += pair[1];
        } else {
          scores[i] += to_float<kType>(row[place(key, sequence_.keys) * bias.strides[3]]);
          scores[i + 1] += to_float<kType>(row[place(key + 1, sequence_.keys) * bias.strides[3]]);
        }
      }
    }
  }

  // The bits of this lane's columns that lie before `column`.
  FUSEDOPS_INLINE static u32 bits_before(int column) {
    column = clamped(column, 0, Config::kTileK);
    const int count = column / 8 * 2 + clamped(column % 8 - 2 * lane_in_quad(), 0, 2);
    return __funnelshift_lc(~0u, 0u, count);
  }

  FUSEDOPS_INLINE void hide(const AttentionProblem& problem, Scores& scores, int first_key, Bits visible) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Config::kPlanned) visible.rows[half] >>= MaskPlan::bit_of(first_key);
      visible.rows[half] &= bits_before(problem.last_visible_key(sequence_, query(half)) + 1 - first_key) &
                            ~bits_before(problem.first_visible_key(sequence_, query(half)) - first_key);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!(visible.rows[half_of(i)] & 1u << MaskPlan::bit_of(column_of(i)))) scores[i] = negative_infinity();
    }
  }

  int sample_, head_, first_query_;
  Sequence sequence_;
};

}  // namespace fusedops
