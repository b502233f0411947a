// What the host passes to the tiled kernels, beyond the problem itself.
#pragma once

#include "common/attention.h"
#include "common/experts.h"
#include "common/linear.h"

namespace fusedops {

constexpr int kWarpSize = 32;
constexpr int kWarpgroupSize = 128;
constexpr int kHopperSharedBytes = 227 * 1024;

// TMA moves boxes of 64 16-bit columns, the width of the 128-byte swizzle that wgmma reads.
constexpr int kBoxColumns = 64;
constexpr int kBoxRowBytes = 128;

// The channels of a result that attention's registers hold. A wider one is made in two halves.
constexpr int kMaxResultDim = 256;

// The driver's CUtensorMap.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// A stream is one head of one sample, and a slot is one tile of its queries. Work is numbered in groups of streams
// whose keys and values fit L2 together. Within a group the last slots go first, since causal work is longest there.
struct AttentionSchedule {
  int streams, slots, group_streams;
  int* counter;  // starts at zero and deals out uneven work; null for a fixed rotation
};

struct AttentionParams {
  AttentionProblem problem;
  AttentionSchedule schedule;
};

struct HopperAttentionParams {
  TensorMap q, k, v;  // axes, fastest first: dim, tokens, heads, batch
  AttentionParams common;
};

// What a backward pass works out for each query before its main kernels. Each sequence's queries are padded to whole
// slots, so that a tile of them is read without a check.
struct QueryTerms {
  // A weight is exp2((score - largest) * log2(e) - exponent). Unless scores are scaled first, `exponent` holds both.
  enum Field : int { kExponent, kDelta, kLargest, kFields };  // delta is the query's out . d_out

  float* fields;   // [kFields, streams, slots, slot_queries]
  float* dq_sums;  // [streams, slots, slot_queries * head_dim] in the tensor cores' order, if dq is summed atomically
  int streams, slots, slot_queries;

  FUSEDOPS_INLINE constexpr Index queries() const { return Index(streams) * slots * slot_queries; }

  // The slot that a sequence starts at.
  FUSEDOPS_INLINE constexpr int first_slot(bool packed, int heads, int sample, int head, int first_row) const {
    return packed ? head * slots + first_row / slot_queries + sample : (sample * heads + head) * slots;
  }
};

// A pass that makes dk and dv gets the problem transposed (see attention/schedule.cuh), so q and d_out are what it
// streams. One that makes dq streams k and v.
struct BackwardParams {
  AttentionParams common;
  Strided own[2], streamed[2];  // q and d_out, or k and v
  Strided results[2];           // dq, or dk and dv
  Strided d_scores, d_lse, deltas;
  QueryTerms terms;
  int query_heads;
  int part;  // which half of its result a pass makes, past kMaxResultDim
};

struct HopperBackwardParams {
  TensorMap own[2], streamed[2];
  BackwardParams common;
};

struct HopperLinearParams {
  static constexpr int kWeightBoxRows = 64;
  static constexpr int kOutputBoxRows = 16;

  // With less, a tile that both consumers share has too few steps to send out the products that training keeps.
  static constexpr int kMinSharedDepth = 1024;

  // Each block of a cluster loads whole boxes of the weights, or a slice of each if they do not share out evenly.
  FUSEDOPS_INLINE static constexpr int weight_slice_rows(int tile_columns, int cluster) {
    return kWeightBoxRows / (tile_columns / kWeightBoxRows % cluster == 0 ? 1 : cluster);
  }

  // One layer that keeps its products has no siblings, so they take their places among the results.
  static constexpr int kBefore = 1, kUp = 2;

  // TMA is slow to fill a box's rows past the end with zeros. So the last rows of x come in a box of their own size.
  TensorMap x, last_of_x, up_weight, weights[kMaxSiblings], results[kMaxSiblings];
  LinearGroup group;
};

// With terms. Every tile takes as many steps: where a term is not for its columns, it starts past the end of the depth
// and so loads zeros.
struct HopperTermParams : HopperLinearParams {
  struct Maps {
    TensorMap x, last_of_x, weight;
  };

  struct Span {
    int depth, start, up_start;
  };

  Maps maps[kMaxTerms];  // of each sibling's term, or else of all the terms
  Span spans[kMaxTerms];
  int steps;  // that they add to a tile
};
static_assert(sizeof(HopperTermParams) <= 4096);

struct Float32LinearParams {
  TensorMap x;
  LinearGroup group;
};

struct FewRowsParams {
  static constexpr int kMaxRows = 16;
  static constexpr int kTileColumns = 16;

  LinearGroup group;
  int tiles;
};

struct HopperFewRowsParams {
  static constexpr int kMaxRows = 64, kMaxSplits = 8;
  static constexpr int kNormalisedBytes = 16 << 10;  // for a block's share of the depth of all rows
  static constexpr int kSharedBytes = 102 << 10;     // two blocks leave an SM room for one of decoding's attention

  TensorMap x, weights[kMaxSiblings];  // a gated layer has no siblings, so `up` is the second
  LinearGroup group;
  int splits;  // of the depth, among the blocks of a cluster
};

// A tile is 8 rows, each one query of one head of a group. With several splits of the keys, a second kernel merges
// their partial results.
struct DecodeParams {
  static constexpr int kMaxQueries = 8;
  static constexpr int kTileRows = 8;
  static constexpr int kChunkKeys = 16;  // that a warp takes at once

  AttentionProblem problem;
  int row_tiles, splits;

  // [batch, kv_heads, row_tiles, splits, kTileRows, value_dim + 2]. Without these, a tile's blocks are a cluster, and
  // their number divides kTileRows.
  float* partials;
};

// A stretch of one expert's pairs in the sorted list. A product's table repeats it for each of its tiles of rows, from
// `first_tile` on, and ends in entries with a negative expert. A gradient's table has each expert once.
struct alignas(16) Group {
  static constexpr int kMaxTiles = 16;  // whose rows stay in L2 while the weights pass

  int expert, first, pairs, first_tile;
};

// The pairs, expert by expert.
struct Sorted {
  Group* groups;
  int group_count;
  int *pairs, *tokens;
};

struct SortParams {
  Routing routing;
  Sorted sorted;
  int* counts;    // [blocks, experts]
  int tile_rows;  // zero for a gradient
  bool only_counts;
};

struct GroupedParams {
  GroupedProduct problem;
  Sorted sorted;
  int down, across;  // the tiles for each entry of the groups
};

struct HopperGroupedParams {
  TensorMap weights;
  GroupedParams common;
};

}  // namespace fusedops
