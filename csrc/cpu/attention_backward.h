// Attention's backward. One thread takes a head of K and V with all of its queries, so no sum is shared and the result
// is reproducible. The layout is the forward's, with one query in each lane.
#pragma once

#include "cpu/scores.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// A tile's weights, or their scores' gradients, with a row for each key and a column for each query.
using TileValues = float[kTileKeys][kTileQueries];

// A first sweep over the keys keeps the weights and their gradients, and sums their products to each query's delta. The
// usual out . d_out is the same number, but its rounding would not cancel theirs where one key has all the weight.
class GradientPanel : ScorePanel {
 public:
  struct KeyValues {
    PanelRow weight, gradient, slope;
  };

  // `kept` has room for every key of the sequence.
  void start(const AttentionGradients& gradients, const Head& head, int first_query, KeyValues* kept) {
    const AttentionProblem& problem = gradients.forward;
    ScorePanel::start(problem, head, first_query);
    gradients_ = &gradients;
    kept_ = kept;
    load_panel(d_out_, gradients.d_out, problem.value_dim);
    const float sink = head.sink(problem);
    for (int query = 0; query < kPanelWidth; ++query) {
      const float* log_sum = static_cast<const float*>(problem.log_sums.data) + token_offset(problem.log_sums, query);
      const bool empty = query >= count_ || log_sum[1] == -kInfinity;  // an infinite rest makes its weights zero
      lane(largest_, query) = empty ? 0.f : log_sum[0];
      lane(rest_, query) = empty ? kInfinity : log_sum[1];
      lane(delta_, query) = 0.f;
      lane(total_, query) = __builtin_expf(sink - lane(largest_, query) - lane(rest_, query));
    }
    __builtin_memset(dq_, 0, problem.head_dim * sizeof(PanelRow));
  }

  void weigh(const FloatTile& tile) {
    PanelRow scores[kTileKeys], gradients[kTileKeys], slopes[kTileKeys];
    const auto [begin, end] = score(scores, tile, slopes);
    if (end - begin < tile.count) __builtin_memset(kept_ + tile.first, 0, tile.count * sizeof(KeyValues));
    if (begin >= end) return;
    multiply_over_channels(gradients, tile.from(tile.v, begin), end - begin, problem_->value_dim, d_out_, 1.f);
    drop(gradients, tile, begin, end);
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats delta = {}, total = {};
      for (int key = 0; key < end - begin; ++key) {
        KeyValues& kept = kept_[begin + key];
        total += kept.weight[v] = exp2((scores[key][v] - largest_[v] - rest_[v]) * kLog2E);
        delta += kept.weight[v] * (kept.gradient[v] = gradients[key][v]);
        kept.slope[v] = problem_->softcap != 0.f ? slopes[key][v] * problem_->scale : splat(problem_->scale);
      }
      delta_[v] += delta;
      total_[v] += total;
    }
  }

  // Between the sweeps. The log-sum-exp's derivative by a score is that score's weight, so its gradient shifts delta.
  void settle() {
    for (int v = 0; v < kPanelVectors; ++v) {
      share_[v] = total_[v] == 0.f ? Floats{} : 1.f / total_[v];
      delta_[v] *= share_[v];
    }
    for (int query = 0; query < count_; ++query) {
      const Place place = head_.query(first_query_ + query);
      if (gradients_->deltas.dtype != Dtype::kNone) float_at(gradients_->deltas, place) = lane(delta_, query);
      if (gradients_->d_lse.dtype != Dtype::kNone && lane(total_, query) != 0.f)
        lane(delta_, query) -= float_at(gradients_->d_lse, place);
    }
  }

  // The second sweep adds the tile's share of dq, and fills in this panel's columns.
  void differentiate(const FloatTile& tile, TileValues& all_weights, TileValues& all_gradients) {
    PanelRow weights[kTileKeys], gradients[kTileKeys];
    const KeyValues* kept = kept_ + tile.first;
    for (int v = 0; v < kPanelVectors; ++v) {
      const Floats share = share_[v], delta = delta_[v];
      for (int key = 0; key < tile.count; ++key) {
        weights[key][v] = kept[key].weight[v] * share;
        gradients[key][v] = weights[key][v] * (kept[key].gradient[v] - delta);
      }
    }
    if (gradients_->d_scores.dtype != Dtype::kNone) store_for_biases(gradients, tile.first, tile.first + tile.count);
    drop(weights, tile, tile.first, tile.first + tile.count);

    for (int key = 0; key < tile.count; ++key) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const int column = first_query_ % kTileQueries + v * kLanes;
        store(all_weights[key] + column, weights[key][v]);
        store(all_gradients[key] + column, gradients[key][v] *= kept[key].slope[v]);
      }
    }
    multiply_over_keys(tile.k, tile.count, problem_->head_dim, gradients,
                       [&](int dim, int at, Floats sum) { dq_[dim][at] += sum; });
  }

  void finish() {
    float row[kMaxHeadDim] = {};
    for (int query = 0; query < count_; ++query) {
      for (int dim = 0; dim < problem_->head_dim; ++dim) row[dim] = lane(dq_[dim], query);
      narrow(gradients_->dq.data, gradients_->dq.dtype, token_offset(gradients_->dq, query), row, problem_->head_dim);
    }
  }

 private:
  void store_for_biases(PanelRow* gradients, int begin, int end) const {
    const Strided& d_scores = gradients_->d_scores;
    const auto place = [&](int token) { return problem_->position_of(head_.sequence, token); };
    for (int query = 0; query < count_; ++query) {
      float* row =
          static_cast<float*>(d_scores.data) + d_scores.offset(head_.sample, head_.head, place(first_query_ + query));
      for (int key = begin; key < end; ++key) row[place(key)] = lane(gradients[key - begin], query);
    }
  }

  const AttentionGradients* gradients_;
  KeyValues* kept_;
  PanelRow d_out_[kMaxHeadDim], dq_[kMaxHeadDim], largest_, rest_, delta_, total_, share_;
};

// A tile of q or d_out with the channels in the lanes, and the product that it takes part in.
class TokenPanels {
 public:
  TokenPanels(const Strided& tensor, const Head& head, int first_query, int queries, int head_dim)
      : queries_(queries), head_dim_(head_dim) {
    for (int query = 0; query < queries; ++query) {
      const Index offset = tensor.offset(head.sample, head.head, head.sequence.first_query + first_query + query);
      for (int dim = 0; dim < head_dim; dim += kPanelWidth) {
        PanelRow& row = rows_[dim / kPanelWidth][query];
        row[1] = Floats{};
        widen(&lane(row, 0), tensor.data, tensor.dtype, offset + dim, lesser(kPanelWidth, head_dim - dim));
      }
    }
  }

  // sums[key] += values[key] . tile
  void add_to(float* sums, const TileValues& values, int keys) const {
    const int stride = key_sum_stride(head_dim_);
    for (int dim = 0; dim < head_dim_; dim += kPanelWidth) {
      multiply({values[0], kTileQueries, 1}, keys, rows_[dim / kPanelWidth], queries_,
               [&](int key, int at, Floats sum) {
                 float* place = sums + key * stride + dim + at * kLanes;
                 store(place, load(place) + sum);
               });
    }
  }

 private:
  const int queries_, head_dim_;
  PanelRow rows_[kMaxHeadDim / kPanelWidth][kTileQueries];
};

inline void differentiate_tile(const AttentionGradients& gradients, const Head& head, int first_query, float* dk,
                               float* dv, GradientPanel::KeyValues* kept) {
  const AttentionProblem& problem = gradients.forward;
  const int queries = lesser(kTileQueries, head.sequence.queries - first_query), used = ceil_div(queries, kPanelWidth);
  GradientPanel panels[kPanels];
  for (int i = 0; i < used; ++i)
    panels[i].start(gradients, head, first_query + i * kPanelWidth, kept + Index(i) * head.sequence.keys);
  const TokenPanels q(problem.q, head, first_query, queries, problem.head_dim);
  const TokenPanels d_out(gradients.d_out, head, first_query, queries, problem.value_dim);

  each_key_tile(problem, head, first_query, 1, [&](const FloatTile& tile) {
    for (int i = 0; i < used; ++i) panels[i].weigh(tile);
  });
  for (int i = 0; i < used; ++i) panels[i].settle();
  each_key_tile(problem, head, first_query, 1, [&](const FloatTile& tile) {
    TileValues weights, d_scores;
    for (int i = 0; i < used; ++i) panels[i].differentiate(tile, weights, d_scores);
    q.add_to(dk + Index(tile.first) * key_sum_stride(problem.head_dim), d_scores, tile.count);
    d_out.add_to(dv + Index(tile.first) * key_sum_stride(problem.value_dim), weights, tile.count);
  });
  for (int i = 0; i < used; ++i) panels[i].finish();
}

inline void attention_backward(const AttentionGradients& gradients, Index item, ScratchLine* lines) {
  float* scratch = reinterpret_cast<float*>(lines);
  const AttentionProblem& problem = gradients.forward;
  const int sample = item / problem.kv_heads, kv_head = item % problem.kv_heads,
            group = problem.heads / problem.kv_heads;
  const Sequence sequence = problem.sequence(sample);
  const int dims[2] = {problem.head_dim, problem.value_dim};
  const Index strides[2] = {key_sum_stride(dims[0]), key_sum_stride(dims[1])},
              floats = sequence.keys * (strides[0] + strides[1]);
  float* sums[2] = {scratch, scratch + sequence.keys * strides[0]};
  auto* kept = reinterpret_cast<GradientPanel::KeyValues*>(scratch + floats);
  __builtin_memset(scratch, 0, floats * sizeof(float));

  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    for (int query = 0; query < sequence.queries; query += kTileQueries) {
      differentiate_tile(gradients, {sequence, sample, head, kv_head}, query, sums[0], sums[1], kept);
    }
  }
  for (int i = 0; i < 2; ++i) {
    const Strided& result = i == 0 ? gradients.dk : gradients.dv;
    for (int key = 0; key < sequence.keys; ++key) {
      narrow(result.data, result.dtype, result.offset(sample, kv_head, sequence.first_key + key),
             sums[i] + key * strides[i], dims[i]);
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
