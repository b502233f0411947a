// What attention's tiled kernels share on the host, forward and backward.
#pragma once

#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

struct AttentionTile {
  int queries, keys;
};

constexpr int kTinySide = 32, kSmallSide = 64;

// The side of a small square tile, if the sequences are short enough for one, and otherwise zero.
int short_side(const AttentionProblem& problem);

inline bool may_run_on_wgmma(const AttentionProblem& problem, const Card& card) {
  return card.has_wgmma() && problem.q.dtype != Dtype::kFloat32;
}

inline bool runs_on_wgmma(const AttentionProblem& problem, const Card& card) {
  return may_run_on_wgmma(problem, card) && short_side(problem) == 0;
}

// A size whose result is made in halves has whole boxes in each.
inline int padded_dim(int dim, int step = 32) {
  if (dim > kMaxResultDim) step = 2 * kBoxColumns;
  return ceil_div(dim, step) * step;
}

// The channels of q and k, and of v, that a variant has room for.
struct HeadDims {
  int head, value;

  HeadDims(int head, int value) : head(head), value(value) {}
  explicit HeadDims(const AttentionProblem& problem, int step = 32)
      : HeadDims(padded_dim(problem.head_dim, step), padded_dim(problem.value_dim, step)) {}

  int widest() const { return greater(head, value); }
};

inline bool has_bias(const AttentionProblem& problem) { return problem.biases[0].dtype != Dtype::kNone; }

inline bool has_band(const AttentionProblem& problem) {
  return problem.band_low > -problem.keys || problem.band_high < problem.queries;
}

// Whether some pieces of work take longer than others, so that a counter should deal them out.
inline bool is_uneven(const AttentionProblem& problem) {
  return problem.is_packed() || problem.plan.bits != nullptr || has_band(problem);
}

bool scales_first(const AttentionProblem& problem);

// Adds the settings that attention/score_hook.cuh reads, and the types and sizes.
void describe_hook(Variant& variant, const AttentionProblem& problem, HeadDims dims);

// Adds those, and the ones that attention/schedule.cuh and attention/scores.cuh read.
void describe_scores(Variant& variant, const AttentionProblem& problem, AttentionTile tile, HeadDims dims,
                     bool transposed);

// Config::kPageRows, for a kernel that takes this many keys at once.
int page_rows(const AttentionProblem& problem, int keys);

AttentionSchedule schedule_for(const AttentionProblem& problem, AttentionTile tile);

TensorMap map_heads(const Stream& stream, const AttentionProblem& problem, const Strided& tensor, int channels,
                    int tokens, int heads, int box_rows);

}  // namespace fusedops::cuda
