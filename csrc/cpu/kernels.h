// The CPU kernels. Each works on a range of independent items, so that the caller can spread them over threads.
#pragma once

#include "common/attention.h"
#include "common/linear.h"
#include "common/norm.h"
#include "common/rotary.h"

namespace fusedops::cpu {

constexpr int kTileQueries = MaskPlan::kBlockQueries;

// The rows that short_product takes. With fewer, most of its lanes would idle.
constexpr int kMinShortRows = 12, kMaxShortRows = 64;

struct Kernels {
  const char* name;

  // An item is one head of one slot: kTileQueries queries of a sample, or a packed slot of that size.
  void (*attention)(const AttentionProblem&, Index begin, Index end);
  // An item is one row of the plan's blocks.
  void (*plan_mask)(const MaskPlanProblem&, Index begin, Index end);
  // An item is a column. It takes fp32 with a dense depth, and leaves the epilogue to be done.
  void (*short_product)(const LinearProblem&, Index begin, Index end);
  // For the rest an item is a row. Rotary counts q's rows and then k's.
  void (*norm)(const NormProblem&, Index begin, Index end);
  void (*rotary)(const RotaryProblem&, Index begin, Index end);
  void (*epilogue)(const EpilogueProblem&, Index begin, Index end);
};

FUSEDOPS_INLINE Index attention_slots(const AttentionProblem& problem) {
  return problem.is_packed() ? problem.packed_slots(kTileQueries) : ceil_div(problem.queries, kTileQueries);
}

FUSEDOPS_INLINE Index attention_items(const AttentionProblem& problem) {
  return attention_slots(problem) * (problem.is_packed() ? 1 : problem.batch) * problem.heads;
}

// The build for the widest instruction set that this processor has, or the one that FUSEDOPS_CPU names.
const Kernels& kernels();

}  // namespace fusedops::cpu
