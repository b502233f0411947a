// The CPU kernels. Each works on a range of independent items, so that the caller can spread them over threads.
#pragma once

#include "common/append.h"
#include "common/attention.h"
#include "common/experts.h"
#include "common/linear.h"
#include "common/loss.h"
#include "common/norm.h"
#include "common/quantised.h"
#include "common/rotary.h"

// Whether the compiler knows the bf16 products of AVX-512 and AMX.
#define FUSEDOPS_HAS_PAIRS (__GNUC__ >= 11 || __clang_major__ >= 12)

namespace fusedops::cpu {

constexpr int kTileQueries = MaskPlan::kBlockQueries;

// The rows that short_product takes. With fewer, most of its lanes would idle.
constexpr int kMinShortRows = 12, kMaxShortRows = 64;
constexpr int kShortColumns = 24;  // that it makes at once

// y = x weight^T in fp32.
struct ShortProduct {
  Rows x, weight, y;
  int rows, depth;
};

// With fewer, most lanes of long_product would idle.
constexpr int kMinLongColumns = 32;

// y = x weight^T + bias in fp32, for a depth of at least one. An item is one row of one block of columns.
struct LongProduct {
  static constexpr int kMaxBlockColumns = 128;

  Rows x, y;
  const float *weight, *bias;
  Index weight_strides[2];  // one of them is 1
  Index rows;
  int columns, depth;

  // The blocks are alike, so that equal ranges of items take equal time. Each is whole panels of the widest build.
  FUSEDOPS_INLINE int block_columns() const {
    return ceil_div(ceil_div(columns, ceil_div(columns, kMaxBlockColumns)), 32) * 32;
  }
  FUSEDOPS_INLINE Index items() const { return ceil_div(columns, block_columns()) * rows; }
};

// The side of the blocks that products of bf16 pairs are made in.
constexpr int kPairBlock = 32;

// Layers in bf16, with at least one block of rows, and whole blocks of inputs and columns. An item is a chunk of rows
// for one range of columns, whose weights stay in L2 from item to item.
struct PairProduct {
  static constexpr int kChunkRows = 2 * kPairBlock;

  // How many of a worker's items are taken. AMX's speed differs widely among a shared host's cores, so a worker that
  // has finished its own takes the others'.
  struct alignas(64) Progress {
    Index taken;
  };

  LinearGroup group;
  int workers;
  Progress* progress;  // one for each

  FUSEDOPS_INLINE Index rows() const { return group.parts[0].epilogue.rows; }
  FUSEDOPS_INLINE Index chunks() const { return ceil_div<Index>(rows(), kChunkRows); }

  // For one block of columns.
  FUSEDOPS_INLINE Index panel_lines() const { return Index(group.parts[0].depth) * (1 + group.parts[0].is_gated()); }

  // A worker turns a range's weights for itself, so it should have enough rows to repay that.
  FUSEDOPS_INLINE Index ranges() const {
    constexpr Index kMostLines = 8 << 10, kLeastRows = 256;
    const Index blocks = group.tiles(kPairBlock), to_fit = ceil_div(blocks * panel_lines(), kMostLines);
    return lesser(blocks, greater(to_fit, ceil_div(workers * kLeastRows, rows())));
  }
  FUSEDOPS_INLINE Index scratch_lines() const {
    return ceil_div<Index>(group.tiles(kPairBlock), ranges()) * panel_lines();
  }
};

// With more rows, it pays to widen 8-bit weights for BLAS.
constexpr int kMaxByteRows = 64;

// y = x (weight * scale)^T + bias. x is in fp32, and its rows end in zeros up to a whole ScratchLine.
struct ByteProduct {
  Rows x, weight, scale, bias, y;
  int rows, depth;
};

struct RoundingProblem {
  Rows x;
  Float8Rows y;
  int width;
};

// Takes one expert's product through the gate, and row i to row pairs[i] of y and of `before`.
struct GatedRows {
  Rows product, y, before;
  const int* pairs;
  int inner;
  Gate gate;
};

// With no more queries than this, a lane for each would leave most lanes idle.
constexpr int kMaxDecodeQueries = 4;

struct alignas(64) ScratchLine {
  float values[16];
};

struct Kernels {
  const char* name;

  // An item is one head of one slot: kTileQueries queries of a sample, or a packed slot of that size.
  void (*attention)(const AttentionProblem&, Index begin, Index end);
  // For a few queries. An item is one K and V head of one sequence.
  void (*decode)(const AttentionProblem&, Index begin, Index end);
  // An item is one of the problem's moves.
  void (*append)(const AppendProblem&, Index begin, Index end);
  // An item is one row of the plan's blocks.
  void (*plan_mask)(const MaskPlanProblem&, Index begin, Index end);
  // An item of the first two is a column.
  void (*byte_product)(const ByteProduct&, Index begin, Index end);
  void (*short_product)(const ShortProduct&, Index begin, Index end);
  void (*long_product)(const LongProduct&, Index begin, Index end);
  // For the rest an item is a row. Rotary counts the rows of its operands one after another.
  void (*norm)(const NormProblem&, Index begin, Index end);
  void (*rotary)(const RotaryProblem&, Index begin, Index end);
  void (*epilogue)(const EpilogueProblem&, Index begin, Index end);
  void (*widen_bytes)(const WideningProblem&, Index begin, Index end);
  void (*round_rows)(const RoundingProblem&, Index begin, Index end);
  void (*loss)(const LossProblem&, Index begin, Index end);
  void (*scatter_gated)(const GatedRows&, Index begin, Index end);
  void (*gate_backward)(const GateGradients&, Index begin, Index end);
  void (*expert_sum)(const ExpertSum&, Index begin, Index end);
  void (*choose)(const Choice&, Index begin, Index end);

  // The item is one K and V head of one sequence. `scratch` has scratch_lines for each of its keys.
  void (*attention_backward)(const AttentionGradients&, Index item, ScratchLine* scratch);
  // An item is a worker of the problem's sums, whose partials start as zeros.
  void (*norm_backward)(const NormGradients&, Index begin, Index end);
  void (*activation_backward)(const ActivationGradients&, Index begin, Index end);
  // An item is a column.
  void (*column_sums)(const ColumnSums&, Index begin, Index end);

  // Null without AMX.
  void (*pair_product)(const PairProduct&, int worker, ScratchLine* scratch) = nullptr;
};

// Whole panels of the widest build.
FUSEDOPS_INLINE int key_sum_stride(int head_dim) { return ceil_div(head_dim, 32) * 32; }

// For the sums of dk and dv, and three values for each query of a tile.
FUSEDOPS_INLINE int scratch_lines(const AttentionProblem& problem) {
  return (key_sum_stride(problem.head_dim) + key_sum_stride(problem.value_dim) + 3 * kTileQueries) / 16;
}

FUSEDOPS_INLINE Index attention_slots(const AttentionProblem& problem) {
  return problem.is_packed() ? problem.packed_slots(kTileQueries) : ceil_div(problem.queries, kTileQueries);
}

FUSEDOPS_INLINE Index attention_items(const AttentionProblem& problem) {
  return attention_slots(problem) * (problem.is_packed() ? 1 : problem.batch) * problem.heads;
}

// The build for the widest instruction set that this processor has, or the one that FUSEDOPS_CPU names.
const Kernels& kernels();

// Whether `long_product` should stand in for torch's BLAS.
bool takes_long_products();

}  // namespace fusedops::cpu
