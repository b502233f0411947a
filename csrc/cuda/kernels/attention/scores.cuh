// A tensor core's fragment of scores: where its biases and mask bits lie, and which of its weights are dropped.
#pragma once

#include "attention/schedule.cuh"
#include "attention/score_hook.cuh"
#include "tiles/fragment.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Scores = Fragment<Config::kTileK>;
using Weights = u32[Config::kTileK / 4];  // the same, rounded and packed

// Serves the 16 queries from `first_query` on.
class ScoreRules {
 public:
  // One bit for each score of a lane's upper and lower row, in the order of MaskPlan::bit_of.
  struct Bits {
    u32 rows[2];

    FUSEDOPS_INLINE bool has(int i) const { return rows[half_of(i)] & 1u << MaskPlan::bit_of(column_of(i)); }
  };

  ScoreRules() = default;

  FUSEDOPS_INLINE ScoreRules(const WorkTile& work, int first_query)
      : sample_(work.sample), head_(work.head), first_query_(first_query), sequence_(work.sequence) {}

  // Called before the product, which then hides the loads' latency.
  FUSEDOPS_INLINE Bits load_plan_bits(const AttentionProblem& problem, KeyTile keys) const {
    Bits bits = {{~0u, ~0u}};
    if (keys.plan_hides_some()) {
      const Index matrix = problem.plan.matrix_of(sample_, head_);
      if constexpr (Config::kTransposed) return gather_plan_bits(problem.plan, matrix, keys.first_key());
      const int word = keys.first_key() / MaskPlan::kBlockKeys * MaskPlan::kBlockWords + lane_in_quad();
#pragma unroll
      for (int half = 0; half < 2; ++half) bits.rows[half] = problem.plan.bits_of(matrix, query(half))[word];
    }
    return bits;
  }

  FUSEDOPS_INLINE void apply(const AttentionProblem& problem, Scores& scores, KeyTile keys, Bits plan_bits,
                             float* slopes = nullptr) const {
    ScoreHook::apply(problem, scores, Layout{*this, keys, plan_bits}, slopes);
  }

  // The weights that dropout leaves.
  FUSEDOPS_INLINE Bits kept(const Dropout& dropout, KeyTile keys) const {
    Bits bits = {};
    if constexpr (!Config::kDropout) return bits;
    const u64 seed = *dropout.seed;
    const int parity = lane_row() % 2;
#pragma unroll 2
    for (int column = 0; column < Config::kTileK; column += Dropout::kSquare) {
      const int along = keys.first_key() + column;
      const u32 eight = Config::kTransposed ? dropout.kept_in_square(seed, sample_, head_, along, first_query_,
                                                                     2 * lane_in_quad() + parity, lane_row() / 2)
                                            : dropout.kept_in_square(seed, sample_, head_, first_query_, along,
                                                                     lane_row(), lane_in_quad());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 four =
            Config::kTransposed ? (eight >> 2 * half & 3) | (eight >> (2 + 2 * half) & 12) : eight >> 4 * half & 15;
        bits.rows[half] |= four << column / 4;
      }
    }
    // Transposed, the lanes of two adjacent rows need half of each other's draws.
#pragma unroll
    for (int half = 0; Config::kTransposed && half < 2; ++half) {
      constexpr u32 kEven = 0x55555555;
      const u32 own = bits.rows[half], other = __shfl_xor_sync(kAllLanes, own, kQuad);
      bits.rows[half] = parity ? (own & ~kEven) | (other & ~kEven) >> 1 : (own & kEven) | (other & kEven) << 1;
    }
    return bits;
  }

  FUSEDOPS_INLINE static void drop(Scores& weights, Bits kept) {
#pragma unroll
    for (int i = 0; Config::kDropout && i < kCount; ++i) weights[i] = kept.has(i) ? weights[i] : 0.f;
  }

  FUSEDOPS_INLINE static void drop(Weights& pairs, Bits kept) {
#pragma unroll
    for (int i = 0; Config::kDropout && i < kCount; i += 2) {
      pairs[i / 2] &= spread_two_bits(kept.rows[half_of(i)], MaskPlan::bit_of(column_of(i)));
    }
  }

  // Writes each value to its place in a tensor that is shaped like a bias.
  FUSEDOPS_INLINE void store(const AttentionProblem& problem, const Strided& tensor, const Scores& values,
                             KeyTile keys) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = query(half_of(i)), key = keys.first_key() + 2 * lane_in_quad() + column_of(i);
      if (row >= sequence_.queries || key >= sequence_.keys) continue;
      static_cast<float*>(tensor.data)[tensor.offset(sample_, head_, position(problem, row), position(problem, key))] =
          values[i];
    }
  }

 private:
  static constexpr int kCount = Config::kTileK / 2;

  struct Layout {
    const ScoreRules& rules;
    const KeyTile& keys;
    const Bits& plan_bits;

    template <Dtype kType>
    FUSEDOPS_INLINE void add_bias(const AttentionProblem& problem, const Strided& bias, Scores& scores) const {
      rules.add_bias<kType>(problem, bias, scores, keys.first_key());
    }

    FUSEDOPS_INLINE void add_alibi(const AttentionProblem& problem, Scores& scores) const {
      const float slope =
          static_cast<const float*>(problem.alibi.data)[problem.alibi.offset(rules.sample_, rules.head_)];
      const int diagonal = rules.query(0) + rules.sequence_.keys - rules.sequence_.queries;
      const float first = keys.first_key() + 2 * lane_in_quad() - diagonal;
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= slope * fabsf(first + (column_of(i) - 8 * half_of(i)));
    }

    FUSEDOPS_INLINE void hide(const AttentionProblem& problem, Scores& scores) const {
      if (rules.is_partial(problem, keys)) rules.hide(problem, scores, keys.first_key(), plan_bits);
    }
  };

  FUSEDOPS_INLINE bool is_partial(const AttentionProblem& problem, KeyTile keys) const {
    const int first_key = keys.first_key();
    const bool band_hides_some = first_key < problem.first_visible_key(sequence_, first_query_ + kFragmentRows - 1) ||
                                 first_key + Config::kTileK - 1 > problem.last_visible_key(sequence_, first_query_);
    const bool overhangs = Config::kTransposed && first_query_ + kFragmentRows > sequence_.queries;
    return band_hides_some || overhangs || keys.plan_hides_some();
  }

  FUSEDOPS_INLINE int query(int half) const { return first_query_ + lane_row() + 8 * half; }

  FUSEDOPS_INLINE int position(const AttentionProblem& problem, int token) const {
    return Config::kPacked ? problem.position_of(sequence_, token) : token;
  }

  // Transposed, a lane's two keys lie in one word of each query's bits, two bits apart.
  FUSEDOPS_INLINE Bits gather_plan_bits(const MaskPlan& plan, Index matrix, int first_column) const {
    const int word = MaskPlan::word_of(query(0)), bit = MaskPlan::bit_of(query(0));
    const auto read = [&](int column) { return plan.bits_of(matrix, column)[word] >> bit; };
    if (plan.queries == 1) return {{0u - (read(0) & 1), 0u - (read(0) >> 2 & 1)}};
    Bits bits = {};
#pragma unroll 16
    for (int i = 0; i < kCount / 2; ++i) {
      const u32 both = read(first_column + i / 2 * 8 + 2 * lane_in_quad() + i % 2);
      bits = {{bits.rows[0] | (both & 1) << i, bits.rows[1] | (both >> 2 & 1) << i}};
    }
    return bits;
  }

  // Positions past either end read the last entry instead. Their scores are hidden or never stored.
  template <Dtype kType>
  FUSEDOPS_INLINE void add_bias(const AttentionProblem& problem, const Strided& bias, Scores& scores,
                                int first_key) const {
    const auto nearest = [&](int token, int count) { return position(problem, min(token, count - 1)); };
    const int lane_key = first_key + 2 * lane_in_quad();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* row = static_cast<const Element<kType>*>(bias.data) +
                        bias.offset(sample_, head_, nearest(query(half), sequence_.queries));
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        const int key = lane_key + column_of(i);
        if constexpr (Config::kBiasInPairs) {
          const auto pair = Vector<kType, 2>::load(row, min(key, sequence_.keys - 2));
          scores[i] += pair[0];
          scores[i + 1] += pair[1];
        } else {
          scores[i] += to_float<kType>(row[nearest(key, sequence_.keys) * bias.strides[3]]);
          scores[i + 1] += to_float<kType>(row[nearest(key + 1, sequence_.keys) * bias.strides[3]]);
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
      if constexpr (Config::kPlanned && !Config::kTransposed) visible.rows[half] >>= MaskPlan::bit_of(first_key);
      if (Config::kTransposed && query(half) >= sequence_.queries) visible.rows[half] = 0;
      visible.rows[half] &= bits_before(problem.last_visible_key(sequence_, query(half)) + 1 - first_key) &
                            ~bits_before(problem.first_visible_key(sequence_, query(half)) - first_key);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!visible.has(i)) scores[i] = negative_infinity();
    }
  }

  int sample_, head_, first_query_;
  Sequence sequence_;
};

}  // namespace fusedops
