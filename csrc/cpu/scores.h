// Attention's scores, for its forward and its backward: a panel of queries against each tile of keys that they see.
#pragma once

#include "cpu/head.h"
#include "cpu/panel.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

constexpr int kTileKeys = 64;
constexpr int kPanels = kTileQueries / kPanelWidth;

struct KeyTile {
  int first, count;
  bool plan_hides_some;
  unsigned long long kept[kTileKeys];  // under dropout, a bit for each query of the tile
};

// The same row of the next tile. A head's rows lie too far apart for the hardware to foresee.
FUSEDOPS_INLINE void prefetch_next_tile(const Strided& tensor, Index offset, int channels) {
  const char* ahead =
      static_cast<const char*>(tensor.data) + (offset + kTileKeys * tensor.strides[2]) * size_of(tensor.dtype);
  for (int byte = 0; byte < channels * size_of(tensor.dtype); byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
}

// K and V as floats in adjacent rows. Even fp32 is copied: rows a power of two apart would evict one another.
class FloatTile : public KeyTile {
 public:
  void load(const AttentionProblem& problem, const Head& head) {
    k = widened(buffers_[0], problem, problem.k, head, problem.head_dim);
    v = widened(buffers_[1], problem, problem.v, head, problem.value_dim);
  }

  Matrix from(Matrix matrix, int key) const {
    matrix.data += (key - first) * matrix.row_stride;
    return matrix;
  }

  Matrix k, v;

 private:
  Matrix widened(float* buffer, const AttentionProblem& problem, const Strided& tensor, const Head& head,
                 int channels) const {
    const int stride = ceil_div(channels, kLanes) * kLanes;
    for (int key = 0; key < count; ++key) {
      const Index offset = head.key(problem, first + key).offset_in(tensor);
      widen(buffer + key * stride, tensor.data, tensor.dtype, offset, channels);
      prefetch_next_tile(tensor, offset, channels);
    }
    return {buffer, stride, 1};
  }

  alignas(Floats) float buffers_[2][kTileKeys * kMaxHeadDim];
};

inline void draw_kept(KeyTile& tile, const Dropout& dropout, const Head& head, int first_query, int queries) {
  constexpr int kSquare = Dropout::kSquare;
  __builtin_memset(tile.kept, 0, sizeof(tile.kept));
  for (int query = 0; query < queries; query += query % 8 == 7 ? 9 : 1) {
    for (int key = 0; key < tile.count; key += key % 8 == 6 ? 10 : 2) {
      const unsigned long long eight =
          dropout.kept_in_square(*dropout.seed, head.sample, head.head, first_query + query, tile.first + key,
                                 query % kSquare, key % kSquare / 2);
      for (int i = 0; i < 4; ++i)
        tile.kept[key + i / 2 * 8 + i % 2] |= ((eight >> i & 1) | (eight >> i & 16) << 4) << query;
    }
  }
}

// Calls visit(tile) for the keys that these slots' queries can see. A plan and dropout allow one slot.
template <class Tile = FloatTile, class Visit>
void each_key_tile(const AttentionProblem& problem, const Head& head, int first_query, int slots, Visit visit) {
  const int queries = lesser(slots * kTileQueries, head.sequence.queries - first_query);
  const MaskPlan& plan = problem.plan;
  const MaskPlan::Flags* blocks =
      plan.bits ? plan.blocks_of(plan.matrix_of(head.sample, head.head), first_query) : nullptr;
  const int begin = problem.first_visible_key(head.sequence, first_query) / kTileKeys * kTileKeys;
  const int end = problem.last_visible_key(head.sequence, first_query + queries - 1) + 1;
  for (int key = begin; key < end; key += kTileKeys) {
    const MaskPlan::Flags flags = blocks ? blocks[key / MaskPlan::kBlockKeys] : MaskPlan::kSomeVisible;
    if (!(flags & MaskPlan::kSomeVisible)) continue;
    Tile tile;
    tile.first = key;
    tile.count = lesser(kTileKeys, end - key);
    tile.plan_hides_some = flags & MaskPlan::kSomeHidden;
    tile.load(problem, head);
    if (problem.dropout.is_on()) draw_kept(tile, problem.dropout, head, first_query, queries);
    visit(tile);
  }
}

class ScorePanel {
 protected:
  struct Keys {
    int begin, end;
  };

  void start(const AttentionProblem& problem, const Head& head, int first_query) {
    problem_ = &problem;
    head_ = head;
    first_query_ = first_query;
    count_ = lesser(kPanelWidth, head.sequence.queries - first_query);
    load_panel(queries_, problem.q, problem.head_dim);
  }

  // The queries' rows of a tensor, transposed.
  void load_panel(PanelRow* panel, const Strided& tensor, int head_dim) const {
    for (int v = 0; v < kPanelVectors; ++v) {
      alignas(Floats) float buffers[kLanes][kHeadFloats];
      const float* rows[kLanes] = {};
      for (int i = 0; i < lesser(kLanes, count_ - v * kLanes); ++i) {
        rows[i] = floats_of(buffers[i], tensor.data, tensor.dtype, token_offset(tensor, v * kLanes + i), head_dim);
      }
      for (int dim = 0; dim < head_dim; dim += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = rows[i] ? load(rows[i] + dim) : Floats{};
        transpose(square);
        for (int i = 0; i < kLanes; ++i) panel[dim + i][v] = square[i];
      }
    }
  }

  // For a few queries PyTorch sums along the lanes, which rounds less, and so do the shorter sums.
  int longest_sum() const {
    constexpr int kFewQueries = 16;
    return count_ < kFewQueries ? kLongestSum / 4 : kLongestSum;
  }

  // Calls finish(channel, vector, sum) with each channel of `rows`, summed over the keys by their `weights`.
  template <class Finish>
  void multiply_over_keys(Matrix rows, int keys, int dims, const PanelRow* weights, Finish finish) const {
    const int longest = longest_sum();
    if (keys <= longest || longest == kLongestSum)
      return multiply({rows.data, 1, rows.row_stride}, dims, weights, keys, finish);
    PanelRow sums[kMaxHeadDim];
    for (int key = 0; key < keys; key += longest) {
      multiply({rows.data + key * rows.row_stride, 1, rows.row_stride}, dims, weights + key,
               lesser(longest, keys - key),
               [&](int dim, int at, Floats sum) { sums[dim][at] = key == 0 ? sum : sums[dim][at] + sum; });
    }
    for (int dim = 0; dim < dims; ++dim) {
      for (int at = 0; at < kPanelVectors; ++at) finish(dim, at, sums[dim][at]);
    }
  }

  // products[key] = factor * rows[key] . panel
  void multiply_over_channels(PanelRow* products, Matrix rows, int keys, int dims, const PanelRow* panel,
                              float factor) const {
    const int longest = longest_sum();
    for (int dim = 0; dim < dims; dim += longest) {
      multiply({rows.data + dim, rows.row_stride, 1}, keys, panel + dim, lesser(longest, dims - dim),
               [&](int key, int at, Floats sum) {
                 products[key][at] = dim == 0 ? sum * factor : sum * factor + products[key][at];
               });
    }
  }

  // Returns the keys that some query sees, at which `scores` starts. `slopes` get the softcap's derivative.
  Keys score(PanelRow* scores, const FloatTile& tile, PanelRow* slopes = nullptr) const {
    return score(scores, tile, slopes, [&](Keys keys, float scale) {
      multiply_over_channels(scores, tile.from(tile.k, keys.begin), keys.end - keys.begin, problem_->head_dim, queries_,
                             scale);
    });
  }

  // The same, where multiply(keys, scale) makes the products.
  template <class Multiply>
  Keys score(PanelRow* scores, const KeyTile& tile, PanelRow* slopes, Multiply multiply) const {
    const Sequence& sequence = head_.sequence;
    const int last_query = first_query_ + count_ - 1;
    int begin = greater(tile.first, problem_->first_visible_key(sequence, first_query_));
    int end = lesser(tile.first + tile.count, problem_->last_visible_key(sequence, last_query) + 1);
    Words bits[MaskPlan::kBlockWords][kPanelVectors];
    if (tile.plan_hides_some) read_plan(bits, begin, end);
    if (begin >= end) return {};

    const float scale = problem_->softcap != 0.f ? problem_->scale / problem_->softcap : problem_->scale;
    multiply(Keys{begin, end}, scale);
    if (problem_->softcap != 0.f) cap(scores, end - begin, slopes);
    for (const Strided& bias : problem_->biases) {
      if (bias.dtype != Dtype::kNone) add_bias(scores, bias, begin, end);
    }
    if (problem_->alibi.dtype != Dtype::kNone) add_alibi(scores, begin, end);
    if (tile.plan_hides_some) hide_planned(scores, bits, begin, end);
    if (begin < problem_->first_visible_key(sequence, last_query) ||
        end - 1 > problem_->last_visible_key(sequence, first_query_)) {
      hide_outside_band(scores, begin, end);
    }
    return {begin, end};
  }

  void drop(PanelRow* values, const KeyTile& tile, int begin, int end) const {
    if (!problem_->dropout.is_on()) return;
    for (int key = begin; key < end; ++key) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const unsigned kept = tile.kept[key - tile.first] >> (first_query_ % kTileQueries + v * kLanes);
        values[key - begin][v] *= kept_scales(kept, problem_->dropout.scale);
      }
    }
  }

  Index token_offset(const Strided& tensor, int query) const {
    return head_.query(first_query_ + query).offset_in(tensor);
  }

  const AttentionProblem* problem_;
  Head head_;
  int first_query_, count_;
  PanelRow queries_[kMaxHeadDim];

 private:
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

  Ints past_diagonal(int key, int v) const { return key - head_.diagonal(first_query_) - v * kLanes - lane_numbers(); }

  void add_alibi(PanelRow* scores, int begin, int end) const {
    const float slope = head_.entry_of(problem_->alibi);
    for (int key = begin; key < end; ++key) {
      for (int v = 0; v < kPanelVectors; ++v)
        scores[key - begin][v] -= slope * magnitude(__builtin_convertvector(past_diagonal(key, v), Floats));
    }
  }

  void hide_outside_band(PanelRow* scores, int begin, int end) const {
    for (int key = begin; key < end; ++key) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const Ints offset = past_diagonal(key, v);
        const auto visible = (offset >= problem_->band_low) & (offset <= problem_->band_high);
        scores[key - begin][v] = visible ? scores[key - begin][v] : splat(-kInfinity);
      }
    }
  }

  void cap(PanelRow* scores, int keys, PanelRow* slopes) const {
    for (int key = 0; key < keys; ++key) {
      for (int v = 0; v < kPanelVectors; ++v) {
        const Floats capped = tanh(scores[key][v]);
        scores[key][v] = capped * problem_->softcap;
        if (slopes) slopes[key][v] = 1.f - capped * capped;
      }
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
};

}  // namespace fusedops::cpu::FUSEDOPS_ISA
