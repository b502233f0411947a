// Attention for a few queries. Lanes run along a head's channels, and the query heads of a group share each key and
// value while it is in cache. A key that none of them sees is never read.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// One query of one head, and its running softmax.
class DecodeRow {
 public:
  static constexpr int kKeys = 32;  // absorbed at once

  void start(const AttentionProblem& problem, int sample, int head, int query) {
    problem_ = &problem;
    sample_ = sample;
    head_ = head;
    query_ = query;
    largest_ = -kInfinity;
    sum_ = 0.f;
    widen(q_, problem.q.data, problem.q.dtype, problem.q.offset(sample, head, query), problem.head_dim);
    __builtin_memset(output_, 0, sizeof(output_));
  }

  // A bit for each of the kKeys keys from `first_key` on that this query sees.
  unsigned look_at(int first_key) {
    const AttentionProblem& problem = *problem_;
    const MaskPlan& plan = problem.plan;
    visible_ = 0;
    const Index matrix = plan.bits ? plan.matrix_of(sample_, head_) : 0;
    if (plan.bits && !(plan.blocks_of(matrix, query_)[first_key / MaskPlan::kBlockKeys] & MaskPlan::kSomeVisible))
      return 0;
    const int last = lesser(problem.last_visible_key(problem.whole(), query_), first_key + kKeys - 1);
    for (int key = greater(problem.first_visible_key(problem.whole(), query_), first_key); key <= last; ++key) {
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
      gather(row, bias.data, bias.dtype, bias.offset(sample_, head_, query_, first_key), bias.strides[3],
             lesser(kKeys, problem.keys - first_key));
      for (int i = 0; i < kKeys; ++i) scores_[i] += row[i];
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
    for (int dim = 0; dim < problem_->head_dim; dim += kLanes) {
      Floats sums[2] = {};
      for (int i = 0; i < kKeys; i += 2) {
        if (read >> i & 1) sums[0] += scores_[i] * load(values[i] + dim);
        if (read >> i & 2) sums[1] += scores_[i + 1] * load(values[i + 1] + dim);
      }
      store(output_ + dim, load(output_ + dim) * shrink_ + (sums[0] + sums[1]));
    }
  }

  void finish(int kv_head) {
    const AttentionProblem& problem = *problem_;
    for (int dim = 0; dim < problem.head_dim; ++dim) output_[dim] = sum_ == 0.f ? 0.f : output_[dim] / sum_;
    if (sum_ == 0.f && problem.empty_rows.dtype != Dtype::kNone) {
      widen(output_, problem.empty_rows.data, Dtype::kFloat32, problem.empty_rows.offset(sample_, kv_head),
            problem.head_dim);
    }
    narrow(problem.out.data, problem.out.dtype, problem.out.offset(sample_, head_, query_), output_, problem.head_dim);
  }

 private:
  const AttentionProblem* problem_;
  int sample_, head_, query_;
  unsigned visible_;
  float largest_, sum_, shrink_;
  float q_[kMaxHeadDim], output_[kMaxHeadDim], scores_[kKeys] = {};
};

inline void decode_rows(const AttentionProblem& problem, int sample, int kv_head, DecodeRow* rows, int count) {
  constexpr int kKeys = DecodeRow::kKeys;
  const int end = problem.last_visible_key(problem.whole(), problem.queries - 1) + 1;
  for (int first_key = problem.first_visible_key(problem.whole(), 0) / kKeys * kKeys; first_key < end;
       first_key += kKeys) {
    unsigned read = 0;
    for (int row = 0; row < count; ++row) read |= rows[row].look_at(first_key);
    if (read == 0) continue;
    float buffers[kKeys][kMaxHeadDim];
    const float* values[kKeys];
    for (int i = 0; i < kKeys; ++i) {
      if (!(read >> i & 1)) continue;
      const auto token = [&](const Strided& tensor) {
        return floats_of(buffers[i], tensor.data, tensor.dtype, tensor.offset(sample, kv_head, first_key + i),
                         problem.head_dim);
      };
      const float* key = token(problem.k);
      for (int row = 0; row < count; ++row) rows[row].score(i, key);
      values[i] = token(problem.v);
    }
    for (int row = 0; row < count; ++row) {
      rows[row].weigh(first_key);
      rows[row].add(values, read);
    }
  }
  for (int row = 0; row < count; ++row) rows[row].finish(kv_head);
}

inline void decode(const AttentionProblem& problem, Index begin, Index end) {
  constexpr int kRowsAtOnce = 8;
  const int group = problem.heads / problem.kv_heads;
  const Index all_rows = Index(group) * problem.queries;
  for (Index item = begin; item < end; ++item) {
    const int sample = item / problem.kv_heads, kv_head = item % problem.kv_heads;
    for (Index first = 0; first < all_rows; first += kRowsAtOnce) {
      DecodeRow rows[kRowsAtOnce];
      const int count = lesser<Index>(kRowsAtOnce, all_rows - first);
      for (int i = 0; i < count; ++i) {
        rows[i].start(problem, sample, kv_head * group + (first + i) / problem.queries, (first + i) % problem.queries);
      }
      decode_rows(problem, sample, kv_head, rows, count);
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
