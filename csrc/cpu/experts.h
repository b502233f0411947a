// What experts do between and after their products, and a router's choice.
#pragma once

#include "cpu/activation.h"
#include "cpu/convert.h"
#include "cpu/kernels.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

FUSEDOPS_INLINE float weight_of(const Rows& weights, Index pair) {
  float weight[kLanes] = {1.f};
  if (weights.dtype != Dtype::kNone) widen(weight, weights.data, weights.dtype, pair, 1);
  return weight[0];
}

// The gates and the ups of up to kPiece channels of one row of a product.
struct GatePiece {
  alignas(Floats) float gates[kPiece], ups[kPiece];

  void load(const Gate& gate, const Rows& product, Index row, int first, int count, int inner) {
    const Index start = row * product.stride;
    if (!gate.interleaved) {
      widen(gates, product.data, product.dtype, start + first, count);
      if (gate.has_up) widen(ups, product.data, product.dtype, start + inner + first, count);
      return;
    }
    float both[2 * kPiece];
    widen(both, product.data, product.dtype, start + 2 * first, 2 * count);
    for (int i = 0; i < count; ++i) gates[i] = both[2 * i], ups[i] = both[2 * i + 1];
    for (int i = count; i % kLanes != 0; ++i) gates[i] = ups[i] = 0.f;
  }

  void save(const Gate& gate, const Rows& product, Index row, int first, int count, int inner) const {
    if (!gate.interleaved) {
      store_floats(product, row, first, gates, count);
      if (gate.has_up) store_floats(product, row, inner + first, ups, count);
      return;
    }
    float both[2 * kPiece];
    for (int i = 0; i < count; ++i) both[2 * i] = gates[i], both[2 * i + 1] = ups[i];
    store_floats(product, row, 2 * first, both, 2 * count);
  }

  // A NaN passes the clamps.
  FUSEDOPS_INLINE Floats limited_gate(const Gate& gate, int i) const {
    const Floats x = FUSEDOPS_ISA::load(gates + i);
    return x > gate.limit ? splat(gate.limit) : x;
  }

  FUSEDOPS_INLINE Floats up_factor(const Gate& gate, int i) const {
    if (!gate.has_up) return splat(1.f);
    const Floats up = FUSEDOPS_ISA::load(ups + i);
    return (up > gate.limit ? splat(gate.limit) : up < -gate.limit ? splat(-gate.limit) : up) + gate.up_offset;
  }
};

inline void scatter_gated(const GatedRows& problem, Index begin, Index end) {
  const Gate& gate = problem.gate;
  with_activation(gate.activation, [&](auto known) {
    GatePiece piece;
    for (Index row = begin; row < end; ++row) {
      for (int first = 0; first < problem.inner; first += kPiece) {
        const int count = lesser(kPiece, problem.inner - first);
        piece.load(gate, problem.product, row, first, count, problem.inner);
        if (problem.before.dtype != Dtype::kNone)
          piece.save(gate, problem.before, problem.pairs[row], first, count, problem.inner);
        for (int i = 0; i < count; i += kLanes)
          store(piece.gates + i, activate<known.kActivation>(piece.limited_gate(gate, i)) * piece.up_factor(gate, i));
        store_floats(problem.y, problem.pairs[row], first, piece.gates, count);
      }
    }
  });
}

template <Activation kActivation>
float differentiate_gate(const GateGradients& problem, Index pair) {
  const Gate& gate = problem.gate;
  const float weight = weight_of(problem.weights, pair);
  GatePiece piece;
  alignas(Floats) float buffer[kPiece];
  Floats d_weight = {};
  for (int first = 0; first < problem.inner; first += kPiece) {
    const int count = lesser(kPiece, problem.inner - first);
    piece.load(gate, problem.before, pair, first, count, problem.inner);
    const float* d_inner = floats_of(buffer, problem.d_inner, pair, first, count);
    for (int i = 0; i < count; i += kLanes) {
      const Floats limited = piece.limited_gate(gate, i), factor = piece.up_factor(gate, i);
      const Floats activated = activate<kActivation>(limited), outer = load(d_inner + i) * weight;
      d_weight += load(d_inner + i) * (activated * factor);
      store(buffer + i, activated * factor * weight);
      store(piece.gates + i,
            load(piece.gates + i) > gate.limit ? Floats{} : through_activation<kActivation>(outer * factor, limited));
      if (gate.has_up) store(piece.ups + i, magnitude(load(piece.ups + i)) > gate.limit ? Floats{} : outer * activated);
    }
    piece.save(gate, problem.d_before, pair, first, count, problem.inner);
    store_floats(problem.weighted, pair, first, buffer, count);
  }
  return sum_of(d_weight);
}

inline void gate_backward(const GateGradients& problem, Index begin, Index end) {
  with_activation(problem.gate.activation, [&](auto known) {
    for (Index pair = begin; pair < end; ++pair)
      problem.d_weights[pair] =
          problem.routing.expert_of(pair) < 0 ? 0.f : differentiate_gate<known.kActivation>(problem, pair);
  });
}

inline void expert_sum(const ExpertSum& problem, Index begin, Index end) {
  const int chosen = problem.routing.chosen;
  alignas(Floats) float sums[kPiece], buffer[kPiece];
  for (Index token = begin; token < end; ++token) {
    for (int first = 0; first < problem.width; first += kPiece) {
      const int count = lesser(kPiece, problem.width - first);
      for (int i = 0; i < count; i += kLanes) store(sums + i, Floats{});
      for (Index pair = token * chosen; pair < (token + 1) * chosen; ++pair) {
        if (problem.routing.expert_of(pair) < 0) continue;
        const float weight = weight_of(problem.weights, pair),
                    *row = floats_of(buffer, problem.rows, pair, first, count);
        for (int i = 0; i < count; i += kLanes) store(sums + i, load(sums + i) + load(row + i) * weight);
      }
      store_floats(problem.y, token, first, sums, count);
    }
  }
}

inline void choose(const Choice& problem, Index begin, Index end) {
  alignas(Floats) float buffer[kMaxExperts], weights[Choice::kMaxChosen] = {};
  unsigned long long keys[kMaxExperts];
  for (Index row = begin; row < end; ++row) {
    const float* scores = floats_of(buffer, problem.scores, row, 0, problem.width);
    for (int i = 0; i < problem.width; ++i) keys[i] = Choice::key_of(scores[i], Words(splat(scores[i]))[0], i);
    for (int choice = 0; choice < problem.chosen; ++choice) {
      int best = 0;
      for (int i = 1; i < problem.width; ++i) best = keys[i] > keys[best] ? i : best;
      keys[best] = 0;
      problem.indices[row * problem.chosen + choice] = best;
      weights[choice] = scores[best];
    }
    if (problem.softmax) {
      const float largest = weights[0], *counted = problem.normalise ? weights : scores;
      double total = 0;
      for (int i = 0; i < (problem.normalise ? problem.chosen : problem.width); ++i)
        total += __builtin_expf(counted[i] - largest);
      for (int i = 0; i < problem.chosen; ++i) weights[i] = __builtin_expf(weights[i] - largest) / total;
    }
    store_floats(problem.weights, row, 0, weights, problem.chosen);
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
