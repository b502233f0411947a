// Tiled attention with an online softmax.
//
// Everything is held transposed, with one query in each vector lane. K and V are then read where they lie, one element
// at a time, and the softmax needs no sums across lanes.
#pragma once

#include "cpu/scores.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// Up to kPanelWidth queries of one head, and their running softmax.
class QueryPanel : protected ScorePanel {
 public:
  using Tile = FloatTile;
  static constexpr int kSlots = 1;  // that share each tile of keys, at most

  void start(const AttentionProblem& problem, const Head& head, int first_query) {
    ScorePanel::start(problem, head, first_query);
    __builtin_memset(output_, 0, problem.value_dim * sizeof(PanelRow));
    const float sink = head.sink(problem);
    for (int v = 0; v < kPanelVectors; ++v) {
      largest_[v] = splat(sink);
      sum_[v] = splat(sink_weight(sink));
    }
  }

  void absorb(const Tile& tile) {
    PanelRow scores[kTileKeys];
    const auto [begin, end] = score(scores, tile);
    if (begin >= end) return;
    const Matrix v = tile.from(tile.v, begin);

    PanelRow shrink;
    weigh(scores, end - begin, shrink);
    drop(scores, tile, begin, end);
    multiply_over_keys(v, end - begin, problem_->value_dim, scores,
                       [&](int dim, int at, Floats sum) { output_[dim][at] = output_[dim][at] * shrink[at] + sum; });
  }

  void finish() {
    const AttentionProblem& problem = *problem_;
    alignas(Floats) float rows[kLanes][kHeadFloats];
    for (int query = 0; query < count_; ++query) {
      if (query % kLanes == 0) results_by_query(rows, query / kLanes);
      float* row = rows[query % kLanes];
      if (lane(sum_, query) == 0.f && problem.empty_rows.dtype != Dtype::kNone && head_.sample < problem.batch) {
        widen(row, problem.empty_rows.data, Dtype::kFloat32, problem.empty_rows.offset(head_.sample, head_.kv_head),
              problem.value_dim);
      }
      narrow(problem.out.data, problem.out.dtype, token_offset(problem.out, query), row, problem.value_dim);
      if (problem.lse.dtype != Dtype::kNone)
        float_at(problem.lse, head_.query(first_query_ + query)) =
            lane(largest_, query) + __builtin_logf(lane(sum_, query));
      if (problem.log_sums.dtype == Dtype::kNone) continue;
      float* log_sum = static_cast<float*>(problem.log_sums.data) + token_offset(problem.log_sums, query);
      log_sum[0] = lane(largest_, query);
      log_sum[1] = __builtin_logf(lane(sum_, query));
    }
  }

 protected:
  void results_by_query(float (&rows)[kLanes][kHeadFloats], int v) const {
    for (int dim = 0; dim < problem_->value_dim; dim += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = dim + i >= problem_->value_dim ? Floats{}
                    : sum_[v] == 0.f               ? Floats{}
                                                   : output_[dim + i][v] / sum_[v];
      }
      transpose(square);
      for (int i = 0; i < kLanes; ++i) store(rows[i] + dim, square[i]);
    }
  }

  // Turns scores into weights relative to the largest score so far. `shrink` brings older sums to that scale.
  void weigh(PanelRow* scores, int keys, PanelRow& shrink) {
    const auto larger = [](Floats a, Floats b) { return a > b ? a : b; };
    PanelRow even = {largest_[0], largest_[1]},
             odd = {largest_[0], largest_[1]};  // four chains, which hide the latency
    for (int key = 0; key < keys; key += 2) {
      for (int v = 0; v < kPanelVectors; ++v) {
        even[v] = larger(scores[key][v], even[v]);
        odd[v] = larger(scores[lesser(key + 1, keys - 1)][v], odd[v]);
      }
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats largest = larger(even[v], odd[v]);
      const Floats base = largest == -kInfinity ? Floats{} : largest;
      Floats sum = {};
      for (int key = 0; key < keys; ++key) sum += scores[key][v] = exp2((scores[key][v] - base) * kLog2E);
      shrink[v] = exp2((largest_[v] - base) * kLog2E);
      sum_[v] = sum_[v] * shrink[v] + sum;
      largest_[v] = largest;
    }
  }

  PanelRow output_[kMaxHeadDim], largest_, sum_;
};

template <class Panel>
void attend(const AttentionProblem& problem, const Head& head, int first_query, int slots) {
  const int queries = lesser(slots * kTileQueries, head.sequence.queries - first_query);
  if (queries <= 0) return;
  const int used = ceil_div(queries, kPanelWidth);
  Panel panels[Panel::kSlots * kPanels];
  for (int i = 0; i < used; ++i) panels[i].start(problem, head, first_query + i * kPanelWidth);

  each_key_tile<typename Panel::Tile>(problem, head, first_query, slots, [&](const auto& tile) {
    for (int i = 0; i < used; ++i) panels[i].absorb(tile);
  });
  for (int i = 0; i < used; ++i) panels[i].finish();
}

inline int sequence_of_slot(const AttentionProblem& problem, int slot) {
  int low = 0;
  for (int high = problem.sequences(); high - low > 1;) {
    const int middle = (low + high) / 2;
    (problem.first_slot(middle, kTileQueries) <= slot ? low : high) = middle;
  }
  return low;
}

template <class Panel>
void attention(const AttentionProblem& problem, Index begin, Index end) {
  const Index slots = attention_slots(problem);
  const bool is_by_slot = problem.is_packed() || problem.plan.bits || problem.dropout.is_on();
  for (Index item = begin, count; item < end; item += count) {
    // The last slots go first, since causal work is longest there.
    count = is_by_slot ? 1 : lesser<Index>(Panel::kSlots, lesser(end - item, slots - item % slots));
    int slot = slots - count - item % slots;
    const int head = item / slots % problem.heads, sample = item / slots / problem.heads;
    const int index = problem.is_packed() ? sequence_of_slot(problem, slot) : sample;
    if (problem.is_packed()) slot -= problem.first_slot(index, kTileQueries);
    attend<Panel>(problem, {problem.sequence(index), index, head, head / (problem.heads / problem.kv_heads)},
                  slot * kTileQueries, count);
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
