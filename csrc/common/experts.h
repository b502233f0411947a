// Mixture-of-experts layers. A pair is one token with one of its chosen experts, numbered token * chosen + choice.
// What lies between the two products has a row for each pair, in that order.
#pragma once

#include "common/linear.h"

namespace fusedops {

constexpr int kMaxExperts = 1024, kMaxPairs = 1 << 30;

struct Routing {
  const void* indices;  // [tokens, chosen], contiguous
  bool is_wide;         // int64, or else int32
  int tokens, chosen, experts;

  FUSEDOPS_INLINE constexpr int pairs() const { return tokens * chosen; }

  // -1 where the index names no expert. Such a pair is skipped, and its rows are neither read nor written.
  FUSEDOPS_INLINE int expert_of(int pair) const {
    const Index index = is_wide ? static_cast<const Index*>(indices)[pair] : static_cast<const int*>(indices)[pair];
    return index >= 0 && index < experts ? int(index) : -1;
  }
};

// inner = activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), or without an `up` the first factor
struct Gate {
  Activation activation;
  bool has_up;
  bool interleaved;  // gate and up alternate, rather than filling a half each
  float limit;       // infinite for none
  float up_offset;

  FUSEDOPS_INLINE constexpr int inner(int columns) const { return has_up ? columns / 2 : columns; }
};

// An operand with a row for each pair, or with one for each token that all its pairs share.
struct PairRows {
  Rows rows;
  int width;
  bool by_token;
};

// With a weight:  y[pair] = gate(left[pair] . weight[expert]^T + bias[expert])
// Without one, a weight's gradient:  y[expert] = the sum over the expert's pairs of left[pair]^T right[pair]
struct GroupedProduct {
  Routing routing;
  PairRows left, right;
  Strided weight;  // [1, experts, columns, left.width], of whose last two axes one is dense
  Rows bias;
  int columns;
  Gate gate;
  Rows y;
  Rows before;  // if present, gets the product before the gate

  FUSEDOPS_INLINE constexpr bool is_gradient() const { return weight.dtype == Dtype::kNone; }
  FUSEDOPS_INLINE constexpr bool is_transposed() const { return weight.strides[3] != 1; }
};

// y[token] = the sum of weights[pair] * rows[pair], in the order of the choices. Absent weights are ones.
struct ExpertSum {
  Routing routing;
  Rows rows, weights, y;  // `weights` is one row
  int width;
};

// `d_inner` lacks the pairs' weights, which lets one pass give those their gradient.
struct GateGradients {
  Routing routing;
  Rows d_inner, before, weights;
  Rows d_before;
  Rows weighted;     // weights * inner
  float* d_weights;  // d_inner . inner
  int inner;
  Gate gate;
};

// Each row's `chosen` largest scores, in falling order. Of equal ones the first wins, and NaN is the largest.
struct Choice {
  static constexpr int kMaxChosen = 32;

  Rows scores, weights;
  Index* indices;
  Index rows;
  int width, chosen;
  bool softmax;    // the weights are the chosen entries of the row's softmax
  bool normalise;  // and are divided by their sum

  // Orders as the scores do, and is above zero.
  FUSEDOPS_INLINE static unsigned long long key_of(float score, unsigned bits, int index) {
    constexpr unsigned kSign = 1u << 31;
    const unsigned long long order = score != score ? ~0u : bits & kSign ? ~bits : bits | kSign;
    return order << 32 | ~unsigned(index);
  }
};

}  // namespace fusedops
