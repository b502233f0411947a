// The arithmetic of attention's backward, for one fragment: from q.k and d_out.v to the weights and the scores'
// gradient.
//
//   weights = exp(scores - log_sum)      d_scores = weights * (dropout(d_weights) - delta)
//
// Two constant factors are left for the stores: the scale for dq and dk, and dropout's for dv.
#pragma once

#include "attention/scores.cuh"

namespace fusedops {

// A tile that some work walks over, and the query head that it belongs to.
struct Step {
  KeyTile tile;
  int head;
};

// Transposed work owns one head of K and V, and so takes each tile for every query head of its group. The heads go
// round first, which keeps the blocks that share a group on the same queries, and those in L2.
class Steps {
 public:
  FUSEDOPS_INLINE Steps(const BackwardParams& params, const WorkTile& work)
      : heads_(Config::kTransposed ? params.query_heads / params.common.problem.heads : 1),
        tiles_(params.common.problem, for_head(work, work.head * heads_), heads_) {}

  FUSEDOPS_INLINE static WorkTile for_head(WorkTile work, int head) {
    work.head = head;
    return work;
  }

  FUSEDOPS_INLINE Step next(const AttentionProblem& problem, const WorkTile& work) {
    if (left_ == 0) {
      tile_ = tiles_.next(problem);
      left_ = heads_;
    }
    return {tile_, work.head * heads_ + --left_};
  }

 private:
  const int heads_;
  VisibleKeyTiles tiles_;
  KeyTile tile_;
  int left_ = 0;
};

// The tile of the other side that a step takes.
FUSEDOPS_INLINE Place streamed_place(const AttentionProblem& problem, const WorkTile& work, Step step) {
  const int head = Config::kTransposed ? step.head : kv_head_of(problem, step.head);
  return {work.sequence.first_key + step.tile.first_key(), head, Config::kPacked ? 0 : work.sample};
}

// Where a step's QueryTerms start.
FUSEDOPS_INLINE Index first_term(const BackwardParams& params, const WorkTile& work, Step step) {
  const Sequence& sequence = work.sequence;
  const int slot = params.terms.first_slot(Config::kPacked, params.query_heads, work.sample, step.head,
                                           Config::kTransposed ? sequence.first_key : sequence.first_query);
  return Index(slot) * params.terms.slot_queries + (Config::kTransposed ? step.tile.first_key() : work.first_query);
}

class ScoreGradients {
 public:
  // `terms` are those of the fragment's first query, with `field_stride` between their fields.
  FUSEDOPS_INLINE ScoreGradients(const AttentionProblem& problem, const WorkTile& work, int first_row, Step step,
                                 const float* terms, Index field_stride)
      : problem_(problem),
        rules_(Steps::for_head(work, step.head), first_row),
        tile_(step.tile),
        terms_(terms),
        field_stride_(field_stride),
        visible_(rules_.load_plan_bits(problem, tile_)) {}

  // Needs neither product, so it can run under them.
  FUSEDOPS_INLINE void draw() { kept_ = rules_.kept(problem_.dropout, tile_); }

  // Turns q.k into the weights before dropout. ScoreHook says what `slopes` get.
  FUSEDOPS_INLINE void weigh(Scores& scores, Scores& slopes) const {
    rules_.apply(problem_, scores, tile_, visible_, slopes);
    if constexpr (Config::kScalesFirst) each(QueryTerms::kLargest, [&](int i, float largest) { scores[i] -= largest; });
    const float to_exponent = Config::kScalesFirst ? kLog2E : problem_.scale * kLog2E;
    each(QueryTerms::kExponent,
         [&](int i, float exponent) { scores[i] = fast_exp2(fmaf(scores[i], to_exponent, -exponent)); });
  }

  template <class Values>
  FUSEDOPS_INLINE void drop(Values& values) const {
    rules_.drop(values, kept_);
  }

  // Turns d_out.v into the factor that takes a weight to its score's gradient.
  FUSEDOPS_INLINE void centre(Scores& gradients) const {
    drop(gradients);
    each(QueryTerms::kDelta, [&](int i, float delta) {
      gradients[i] = Config::kDropout ? fmaf(gradients[i], problem_.dropout.scale, -delta) : gradients[i] - delta;
    });
  }

  FUSEDOPS_INLINE void store(const Strided& d_scores, const Scores& gradients) const {
    rules_.store(problem_, d_scores, gradients, tile_);
  }

 private:
  static constexpr int kCount = Config::kTileK / 2;

  // Calls visit(i, term) for each value of the fragment, with its query's term.
  template <class Visit>
  FUSEDOPS_INLINE void each(QueryTerms::Field field, Visit visit) const {
    const float* terms = terms_ + field * field_stride_;
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
      const float2 pair = Config::kTransposed
                              ? *reinterpret_cast<const float2*>(terms + 2 * lane_in_quad() + column_of(first))
                              : float2{terms[lane_row()], terms[lane_row() + 8]};
#pragma unroll
      for (int i = first; i < first + 4; ++i) visit(i, (Config::kTransposed ? i % 2 : half_of(i)) ? pair.y : pair.x);
    }
  }

  const AttentionProblem& problem_;
  const ScoreRules rules_;
  const KeyTile tile_;
  const float* terms_;
  const Index field_stride_;
  ScoreRules::Bits visible_, kept_;
};

}  // namespace fusedops
