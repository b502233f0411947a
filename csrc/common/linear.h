#pragma once

#include "common/sums.h"

namespace fusedops {

enum class Activation : int { kNone, kRelu, kGelu, kGeluTanh, kSilu, kGeluSigmoid, kReluSquared };

// The tanh form of GELU is x * sigmoid(x * (kGeluTanhLinear + kGeluTanhCubic * x^2)).
constexpr float kGeluTanhLinear = 1.5957691216057308f;
constexpr float kGeluTanhCubic = kGeluTanhLinear * 0.044715f;

// The sigmoid form, which CLIP calls quick GELU, is x * sigmoid(x * kGeluSigmoidSlope).
constexpr float kGeluSigmoidSlope = 1.702f;

constexpr float kNormalPeak = 0.3989422804014327f;  // 1 / sqrt(2 pi), for exact GELU's derivative

// What follows the product:  y = activation(y + bias) * up + residual.  All operands have y's type.
struct EpilogueProblem {
  Rows y, bias, up, residual;
  Index rows;
  int columns;
  Activation activation;

  // For a backward pass: the product, bias included, is kept here rather than in y, and `up` is kept too.
  Rows before;

  FUSEDOPS_INLINE constexpr bool keeps() const { return before.dtype != Dtype::kNone; }

  FUSEDOPS_INLINE constexpr bool has_work() const {
    return keeps() || activation != Activation::kNone || bias.dtype != Dtype::kNone || up.dtype != Dtype::kNone ||
           residual.dtype != Dtype::kNone;
  }
};

// The backward of activation(before) * up. All operands but the sums have one type, and `up` may be absent.
// With no activation so may `d_before`, which leaves only the sums of dy.
struct ActivationGradients {
  Rows dy, before, up;
  Rows d_before, d_up;
  ColumnSums sums;  // of the two, which are the biases' gradients
  Index rows;
  Activation activation;
};

// The product and its epilogue in one kernel. With `up_weight`, `up` is a second product of the same x.
struct LinearProblem {
  Rows x, weight, up_weight;
  bool weight_transposed;  // the weights' rows are [depth, columns] rather than [columns, depth]
  int depth;
  EpilogueProblem epilogue;
  Rows scale, up_scale, x_scale;  // for each row of those of the three that are in 8 bits

  FUSEDOPS_INLINE constexpr bool is_gated() const { return up_weight.dtype != Dtype::kNone; }
};

constexpr int kMaxSiblings = 3;

// Rotary embedding of each head of a group's first two results, whose channels (i, i + head_dim / 2) are a pair. The
// tables have the results' type and an entry for each pair. Row r is token r % tokens of sample r / tokens.
struct HeadRotation {
  int head_dim;  // zero if there is no rotation
  int tokens;
  const void *cos, *sin;
  Index sample_stride, token_stride;
  const void* gains[2];  // if present, each head is first RMS-normalised, and scaled by gain + gain_offset
  float eps, gain_offset;
  bool interleaved;  // channels (2i, 2i + 1) are a pair instead; only the tiled kernel does that
};

// Where a rotated group's second and third results go instead: token i to row slots[i] of [samples, heads, capacity,
// dim].
struct KeyValueCaches {
  Strided tensors[2];
  const Index* slots;  // null if there are no caches
  Index capacity;
};

// A further product that shares a weight's accumulator, such as an adapter's second one. For the tiled kernel its
// operands have the group's type and layout. For those of few rows, x is in fp32 and the weight [columns, depth].
// The target is a sibling's number, or in a gated layer 0 for the gate and 1 for `up`.
struct Term {
  Rows x, weight;
  int depth, target;
};

constexpr int kMaxTerms = 3;

// With `before`, the product is the gradient of activation(before) * up. The result is then before's gradient.
struct ThroughActivation {
  Rows before, up, d_up;
  Activation activation;

  FUSEDOPS_INLINE constexpr bool is_on() const { return before.dtype != Dtype::kNone; }
};

// Products of one x, in one launch. They differ only in their weights, biases and results.
struct LinearGroup {
  LinearProblem parts[kMaxSiblings];
  int count;

  // If present, x is first RMS-normalised, and scaled by gain + gain_offset. Only the kernels for few rows do that.
  Rows gain;
  float eps, gain_offset;

  HeadRotation rotation;  // only on Hopper
  KeyValueCaches caches;  // only there, and for few rows

  bool has_settled_weights;  // no kernel that may still be running writes them
  bool allows_fast_sums;     // of FP8 products, which the tensor cores keep to about 14 bits
  bool allows_tf32;          // the user is content with one TF32 product, which the library makes

  Term terms[kMaxTerms];  // siblings have at most one each
  int term_count;
  ThroughActivation backward;  // only on Hopper, for one plain product

  // The parts' columns are cut into tiles of `width`, which are numbered one part after another.
  struct Tile {
    int part, column;
  };

  FUSEDOPS_INLINE constexpr int tiles(int width) const {
    int total = 0;
    for (int part = 0; part < count; ++part) total += ceil_div(parts[part].epilogue.columns, width);
    return total;
  }

  FUSEDOPS_INLINE constexpr Tile tile(int index, int width) const {
    int part = 0;
    for (; part + 1 < count && index * width >= parts[part].epilogue.columns; ++part) {
      index -= ceil_div(parts[part].epilogue.columns, width);
    }
    return {part, index * width};
  }
};

// The first products of a few rows' adapters: low = scale * x a^T, in fp32. With a gain, x is RMS-normalised first.
struct LowRankProblem {
  struct Adapter {
    Rows a, low;
    int rank;
    float scale;
  };

  Rows x, gain;
  float eps, gain_offset;
  int rows, depth;
  Adapter adapters[kMaxSiblings];  // their matrices have one type, and an absent one has no rank
};

}  // namespace fusedops
