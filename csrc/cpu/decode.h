// Attention for a few queries. Lanes run along a head's channels, and the query heads of a group share each key and
// value while it is in cache. A key that none of them sees is never read.
#pragma once

#include "cpu/head.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// One query of one head, and its running softmax.
class DecodeRow {
 public:
  static constexpr int kKeys = 32;  // absorbed at once

  void start(const AttentionProblem& problem, const Head& head, int query) {
    problem_ = &problem;
    head_ = head;
    query_ = query;
    largest_ = head.sink(problem);
    sum_ = sink_weight(largest_);
    widen(q_, problem.q.data, problem.q.dtype, head.query(query).offset_in(problem.q), problem.head_dim);
    __builtin_memset(output_, 0, ceil_div(problem.value_dim, kLanes) * sizeof(Floats));
  }

  // A bit for each of the kKeys keys from `first_key` on that this query sees.
  unsigned look_at(int first_key) {
    const AttentionProblem& problem = *problem_;
    const MaskPlan& plan = problem.plan;
    visible_ = 0;
    const Index matrix = plan.bits ? plan.matrix_of(head_.sample, head_.head) : 0;
    if (plan.bits && !(plan.blocks_of(matrix, query_)[first_key / MaskPlan::kBlockKeys] & MaskPlan::kSomeVisible))
      return 0;
    const int last = lesser(problem.last_visible_key(head_.sequence, query_), first_key + kKeys - 1);
    for (int key = greater(problem.first_visible_key(head_.sequence, query_), first_key); key <= last; ++key) {
      const unsigned bit =
          !plan.bits || plan.bits_of(matrix, query_)[MaskPlan::word_of(key)] >> MaskPlan::bit_of(key) & 1;
      visible_ |= bit << (key - first_key);
    }
    return visible_;
  }

  void score(int index, const float* key) {
    Floats sum = {};
    for (int dim = 0; dim < problem_->head_dim; dim += kLanes) sum += load(q_ + dim) * load(key + dim);
    scores_[index] = sum_of(sum);
  }

  // Turns the scores into weights relative to the largest score so far.
  void weigh(int first_key) {
    const AttentionProblem& problem = *problem_;
    for (int i = 0; i < kKeys; i += kLanes) {
      const Floats scaled = load(scores_ + i) * problem.scale;
      store(scores_ + i, problem.softcap != 0.f ? tanh(scaled / problem.softcap) * problem.softcap : scaled);
    }
    for (const Strided& bias : problem.biases) {
      if (bias.dtype == Dtype::kNone) continue;
      float row[kKeys] = {};
      gather(row, bias.data, bias.dtype, bias.offset(head_.sample, head_.head, query_, first_key), bias.strides[3],
             lesser(kKeys, problem.keys - first_key));
      for (int i = 0; i < kKeys; ++i) scores_[i] += row[i];
    }
    if (problem.alibi.dtype != Dtype::kNone) {
      const float slope = head_.entry_of(problem.alibi);
      for (int i = 0; i < kKeys; ++i) scores_[i] -= slope * __builtin_abs(first_key + i - head_.diagonal(query_));
    }
    float largest = largest_;
    for (int i = 0; i < kKeys; ++i) {
      if (!(visible_ >> i & 1)) scores_[i] = -kInfinity;
      largest = greater(largest, scores_[i]);
    }
    const float base = largest == -kInfinity ? 0.f : largest;
    Floats sum = {};
    for (int i = 0; i < kKeys; i += kLanes) {
      const Floats weights = exp2((load(scores_ + i) - base) * kLog2E);
      store(scores_ + i, weights);
      sum += weights;
    }
    shrink_ = exp2(splat((largest_ - base) * kLog2E))[0];
    sum_ = sum_ * shrink_ + sum_of(sum);
    largest_ = largest;
  }

  // `values` has a row for each set bit of `read`.
  void add(const float* const* values, unsigned read) {
    for (int dim = 0; dim < problem_->value_dim; dim += kLanes) {
      Floats sums[2] = {};
      for (int i = 0; i < kKeys; i += 2) {
        if (read >> i & 1) sums[0] += scores_[i] * load(values[i] + dim);
        if (read >> i & 2) sums[1] += scores_[i + 1] * load(values[i + 1] + dim);
      }
      store(output_ + dim, load(output_ + dim) * shrink_ + (sums[0] + sums[1]));
    }
  }

  void finish() {
    const AttentionProblem& problem = *problem_;
    for (int dim = 0; dim < problem.value_dim; ++dim) output_[dim] = sum_ == 0.f ? 0.f : output_[dim] / sum_;
    if (sum_ == 0.f && problem.empty_rows.dtype != Dtype::kNone) {
      widen(output_, problem.empty_rows.data, Dtype::kFloat32, problem.empty_rows.offset(head_.sample, head_.kv_head),
            problem.value_dim);
    }
    narrow(problem.out.data, problem.out.dtype, head_.query(query_).offset_in(problem.out), output_, problem.value_dim);
    if (problem.lse.dtype != Dtype::kNone) float_at(problem.lse, head_.query(query_)) = largest_ + __builtin_logf(sum_);
  }

 private:
  const AttentionProblem* problem_;
  Head head_;
  int query_;
  unsigned visible_;
  float largest_, sum_, shrink_;
  float q_[kMaxHeadDim], output_[kMaxHeadDim], scores_[kKeys] = {};
};

inline void decode_rows(const AttentionProblem& problem, const Head& group, DecodeRow* rows, int count) {
  constexpr int kKeys = DecodeRow::kKeys;
  const int end = problem.last_visible_key(group.sequence, group.sequence.queries - 1) + 1;
  for (int first_key = problem.first_visible_key(group.sequence, 0) / kKeys * kKeys; first_key < end;
       first_key += kKeys) {
    unsigned read = 0;
    for (int row = 0; row < count; ++row) read |= rows[row].look_at(first_key);
    if (read == 0) continue;
    float buffers[kKeys][kHeadFloats];
    const float* values[kKeys];
    for (int i = 0; i < kKeys; ++i) {
      if (!(read >> i & 1)) continue;
      const Place place = group.key(problem, first_key + i);
      const auto token = [&](const Strided& tensor, int channels) {
        return floats_of(buffers[i], tensor.data, tensor.dtype, place.offset_in(tensor), channels);
      };
      const float* key = token(problem.k, problem.head_dim);
      for (int row = 0; row < count; ++row) rows[row].score(i, key);
      values[i] = token(problem.v, problem.value_dim);
    }
    for (int row = 0; row < count; ++row) {
      rows[row].weigh(first_key);
      rows[row].add(values, read);
    }
  }
  for (int row = 0; row < count; ++row) rows[row].finish();
}

inline void decode(const AttentionProblem& problem, Index begin, Index end) {
  constexpr int kRowsAtOnce = 8;
  const int group = problem.heads / problem.kv_heads;
  for (Index item = begin; item < end; ++item) {
    const int sample = item / problem.kv_heads, kv_head = item % problem.kv_heads;
    const Sequence sequence = problem.sequence(sample);
    const auto head = [&](int member) { return Head{sequence, sample, kv_head * group + member, kv_head}; };
    const Index all_rows = Index(group) * sequence.queries;
    for (Index first = 0; first < all_rows; first += kRowsAtOnce) {
      DecodeRow rows[kRowsAtOnce];
      const int count = lesser<Index>(kRowsAtOnce, all_rows - first);
      for (int i = 0; i < count; ++i) {
        rows[i].start(problem, head((first + i) / sequence.queries), (first + i) % sequence.queries);
      }
      decode_rows(problem, head(0), rows, count);
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
