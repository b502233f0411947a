// Tiled attention with an online softmax.
//
// Everything is held transposed, with one query in each vector lane. K and V are then read where they lie, one element
// at a time, and the softmax needs no sums across lanes.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/panel.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

constexpr int kTileKeys = 64;
constexpr int kPanels = kTileQueries / kPanelWidth;

struct Head {
  Sequence sequence;
  int sample, head, kv_head;
};

// Up to kPanelWidth queries of one head, and their running softmax.
class QueryPanel {
 public:
  void start(const AttentionProblem& problem, const Head& head, int first_query) {
    problem_ = &problem;
    head_ = head;
    first_query_ = first_query;
    count_ = lesser(kPanelWidth, head.sequence.queries - first_query);
    __builtin_memset(output_, 0, problem.head_dim * sizeof(PanelRow));
    if (count_ < kPanelWidth) __builtin_memset(queries_, 0, problem.head_dim * sizeof(PanelRow));
    for (int query = 0; query < count_; ++query) {
      float buffer[kMaxHeadDim];
      const float* row =
          floats_of(buffer, problem.q.data, problem.q.dtype, token_offset(problem.q, query), problem.head_dim);
      for (int dim = 0; dim < problem.head_dim; ++dim) lane(queries_[dim], query) = row[dim];
    }
    for (int v = 0; v < kPanelVectors; ++v) {
      largest_[v] = splat(-kInfinity);
      sum_[v] = Floats{};
    }
  }

  // `k` and `v` start at `first_key`.
  void absorb(Matrix k, Matrix v, int first_key, int keys, bool plan_hides_some) {
    const Sequence& sequence = head_.sequence;
    const int last_query = first_query_ + count_ - 1;
    int begin = greater(first_key, problem_->first_visible_key(sequence, first_query_));
    int end = lesser(first_key + keys, problem_->last_visible_key(sequence, last_query) + 1);
    Words bits[MaskPlan::kBlockWords][kPanelVectors];
    if (plan_hides_some) read_plan(bits, begin, end);
    if (begin >= end) return;
    k.data += (begin - first_key) * k.row_stride;
    v.data += (begin - first_key) * v.row_stride;

    PanelRow scores[kTileKeys];
    const float scale = problem_->softcap != 0.f ? problem_->scale / problem_->softcap : problem_->scale;
    for (int dim = 0; dim < problem_->head_dim; dim += kLongestSum) {
      multiply({k.data + dim, k.row_stride, 1}, end - begin, queries_ + dim,
               lesser(kLongestSum, problem_->head_dim - dim), [&](int key, int at, Floats sum) {
                 scores[key][at] = dim == 0 ? sum * scale : sum * scale + scores[key][at];
               });
    }
    if (problem_->softcap != 0.f) cap(scores, end - begin);
    for (const Strided& bias : problem_->biases) {
      if (bias.dtype != Dtype::kNone) add_bias(scores, bias, begin, end);
    }
    if (plan_hides_some) hide_planned(scores, bits, begin, end);
    if (begin < problem_->first_visible_key(sequence, last_query) ||
        end - 1 > problem_->last_visible_key(sequence, first_query_)) {
      hide_outside_band(scores, begin, end);
    }

    PanelRow shrink;
    weigh(scores, end - begin, shrink);
    multiply({v.data, 1, v.row_stride}, problem_->head_dim, scores, end - begin,
             [&](int dim, int at, Floats sum) { output_[dim][at] = output_[dim][at] * shrink[at] + sum; });
  }

  void finish() {
    const AttentionProblem& problem = *problem_;
    for (int dim = 0; dim < problem.head_dim; ++dim) {
      for (int v = 0; v < kPanelVectors; ++v) output_[dim][v] = sum_[v] == 0.f ? Floats{} : output_[dim][v] / sum_[v];
    }
    float row[kMaxHeadDim] = {};
    for (int query = 0; query < count_; ++query) {
      for (int dim = 0; dim < problem.head_dim; ++dim) row[dim] = lane(output_[dim], query);
      if (lane(sum_, query) == 0.f && problem.empty_rows.dtype != Dtype::kNone) {
        widen(row, problem.empty_rows.data, Dtype::kFloat32, problem.empty_rows.offset(head_.sample, head_.kv_head),
              problem.head_dim);
      }
      narrow(problem.out.data, problem.out.dtype, token_offset(problem.out, query), row, problem.head_dim);
    }
  }

 private:
  Index token_offset(const Strided& tensor, int query) const {
    return tensor.offset(head_.sample, head_.head, head_.sequence.first_query + first_query_ + query);
  }

  // Loads the block's bits, and narrows [begin, end) to the keys that some query sees.
  void read_plan(Words (*bits)[kPanelVectors], int& begin, int& end) const {
    if (begin >= end) return;
    const MaskPlan& plan = problem_->plan;
    const Index matrix = plan.matrix_of(head_.sample, head_.head);
    unsigned seen[MaskPlan::kBlockWords] = {};
    for (int query = 0; query < kPanelWidth; ++query) {
      const unsigned* words =
          plan.bits_of(matrix, first_query_ + query) + begin / MaskPlan::kBlockKeys * MaskPlan::kBlockWords;
      for (int word = 0; word < MaskPlan::kBlockWords; ++word) {
        bits[word][query / kLanes][query % kLanes] = words[word];
        seen[word] |= words[word];
      }
    }
    const auto is_seen = [&](int key) {
      return seen[MaskPlan::word_of(key) % MaskPlan::kBlockWords] >> MaskPlan::bit_of(key) & 1;
    };
    while (begin < end && !is_seen(begin)) ++begin;
    while (begin < end && !is_seen(end - 1)) --end;
  }

  static void hide_planned(PanelRow* scores, const Words (*bits)[kPanelVectors], int begin, int end) {
    for (int key = begin; key < end; ++key) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const Words visible = bits[MaskPlan::word_of(key) % MaskPlan::kBlockWords][v] & 1u << MaskPlan::bit_of(key);
        scores[key - begin][v] = visible != 0 ? scores[key - begin][v] : splat(-kInfinity);
      }
    }
  }

  void hide_outside_band(PanelRow* scores, int begin, int end) const {
    const int diagonal = first_query_ + head_.sequence.keys - head_.sequence.queries;
    for (int key = begin; key < end; ++key) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const Ints offset = key - diagonal - v * kLanes - lane_numbers();
        const auto visible = (offset >= problem_->band_low) & (offset <= problem_->band_high);
        scores[key - begin][v] = visible ? scores[key - begin][v] : splat(-kInfinity);
      }
    }
  }

  void cap(PanelRow* scores, int keys) const {
    for (int key = 0; key < keys; ++key) {
      for (Floats& values : scores[key]) values = tanh(values) * problem_->softcap;
    }
  }

  void add_bias(PanelRow* scores, const Strided& bias, int begin, int end) const {
    for (int query = 0; query < count_; ++query) {
      float row[kTileKeys];
      const auto place = [&](int token) { return problem_->position_of(head_.sequence, token); };
      const Index start = bias.offset(head_.sample, head_.head, place(first_query_ + query));
      if (place(end - 1) - place(begin) == end - 1 - begin) {
        gather(row, bias.data, bias.dtype, start + place(begin) * bias.strides[3], bias.strides[3], end - begin);
      } else {
        for (int key = begin; key < end; ++key)
          gather(row + key - begin, bias.data, bias.dtype, start + place(key) * bias.strides[3], 0, 1);
      }
      for (int key = 0; key < end - begin; ++key) lane(scores[key], query) += row[key];
    }
  }

  // Turns scores into weights relative to the largest score so far. `shrink` brings older sums to that scale.
  void weigh(PanelRow* scores, int keys, PanelRow& shrink) {
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats largest = largest_[v];
      for (int key = 0; key < keys; ++key) largest = scores[key][v] > largest ? scores[key][v] : largest;
      const Floats base = largest == -kInfinity ? Floats{} : largest;
      Floats sum = {};
      for (int key = 0; key < keys; ++key) sum += scores[key][v] = exp2((scores[key][v] - base) * kLog2E);
      shrink[v] = exp2((largest_[v] - base) * kLog2E);
      sum_[v] = sum_[v] * shrink[v] + sum;
      largest_[v] = largest;
    }
  }

  const AttentionProblem* problem_;
  Head head_;
  int first_query_, count_;
  PanelRow queries_[kMaxHeadDim], output_[kMaxHeadDim], largest_, sum_;
};

// A tile of K or V as floats in adjacent rows. Even fp32 is copied: rows a power of two apart would evict one another.
inline Matrix key_tile(float* buffer, const Strided& tensor, const Head& head, int first_key, int keys, int head_dim) {
  const int stride = ceil_div(head_dim, kLanes) * kLanes;
  for (int key = 0; key < keys; ++key) {
    const Index offset = tensor.offset(head.sample, head.kv_head, head.sequence.first_key + first_key + key);
    widen(buffer + key * stride, tensor.data, tensor.dtype, offset, head_dim);
  }
  return {buffer, stride, 1};
}

inline void attend_tile(const AttentionProblem& problem, const Head& head, int first_query) {
  const int queries = lesser(kTileQueries, head.sequence.queries - first_query);
  if (queries <= 0) return;
  const int used = ceil_div(queries, kPanelWidth);
  QueryPanel panels[kPanels];
  for (int i = 0; i < used; ++i) panels[i].start(problem, head, first_query + i * kPanelWidth);

  const MaskPlan& plan = problem.plan;
  const MaskPlan::Flags* blocks =
      plan.bits ? plan.blocks_of(plan.matrix_of(head.sample, head.head), first_query) : nullptr;
  const int begin = problem.first_visible_key(head.sequence, first_query) / kTileKeys * kTileKeys;
  const int end = problem.last_visible_key(head.sequence, first_query + queries - 1) + 1;
  for (int key = begin; key < end; key += kTileKeys) {
    const MaskPlan::Flags flags = blocks ? blocks[key / MaskPlan::kBlockKeys] : MaskPlan::kSomeVisible;
    if (!(flags & MaskPlan::kSomeVisible)) continue;
    alignas(Floats) float buffers[2][kTileKeys * kMaxHeadDim];
    const int keys = lesser(kTileKeys, end - key);
    const Matrix k = key_tile(buffers[0], problem.k, head, key, keys, problem.head_dim);
    const Matrix v = key_tile(buffers[1], problem.v, head, key, keys, problem.head_dim);
    for (int i = 0; i < used; ++i) panels[i].absorb(k, v, key, keys, flags & MaskPlan::kSomeHidden);
  }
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

inline void attention(const AttentionProblem& problem, Index begin, Index end) {
  const Index slots = attention_slots(problem);
  for (Index item = begin; item < end; ++item) {
    // The last slots go first, since causal work is longest there.
    int slot = slots - 1 - item % slots;
    const int head = item / slots % problem.heads, sample = item / slots / problem.heads;
    const int index = problem.is_packed() ? sequence_of_slot(problem, slot) : sample;
    if (problem.is_packed()) slot -= problem.first_slot(index, kTileQueries);
    attend_tile(problem, {problem.sequence(index), index, head, head / (problem.heads / problem.kv_heads)},
                slot * kTileQueries);
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
