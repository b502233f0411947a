// Attention whose two products are made in bf16, as a GPU makes them. All else is attention.h's.
#pragma once

#include "cpu/attention.h"
#include "cpu/pair_products.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

FUSEDOPS_INLINE int whole_blocks(int count) { return ceil_div(count, kPairBlock) * kPairBlock; }

// Two vectors rounded to bf16, the first in each lane's low half.
FUSEDOPS_INLINE Words paired(Floats even, Floats odd) {
  constexpr unsigned kHalfStep = 0x8000;
  return (Words(even) + kHalfStep) >> 16 | ((Words(odd) + kHalfStep) & 0xffff0000u);
}

// K with a row for each key, and V with a row for each channel. Both are padded with zeros to whole blocks.
class PairTile : public KeyTile {
 public:
  void load(const AttentionProblem& problem, const Head& head) {
    key_pairs_ = whole_blocks(problem.head_dim) / 2;
    const short* values[kTileKeys];
    for (int key = 0; key < whole_blocks(count); ++key) {
      const Place place = head.key(problem, first + lesser(key, count - 1));
      const short* row = row_at(problem.k, place, problem.head_dim);
      for (int dim = 0; dim < problem.head_dim; dim += kPairBlock)
        keys_[(key * key_pairs_ + dim / 2) / kLanes] = run_of(row + dim, key < count ? problem.head_dim - dim : 0);
      values[key] = row_at(problem.v, place, problem.value_dim);
    }
    for (int key = 0; key < count; key += kPairBlock) {
      for (int dim = 0; dim < problem.value_dim; dim += kPairBlock)
        turn_values(values, key, dim, problem.value_dim - dim);
    }
  }

  PairMatrix keys(int from) const { return {keys_ + from * key_pairs_ / kLanes, key_pairs_ * Index(sizeof(unsigned))}; }
  PairMatrix values(int from) const { return {values_[0] + from / kPairBlock, sizeof(values_[0])}; }

 private:
  static const short* row_at(const Strided& tensor, Place place, int channels) {
    prefetch_next_tile(tensor, place.offset_in(tensor), channels);
    return static_cast<const short*>(tensor.data) + place.offset_in(tensor);
  }

  FUSEDOPS_INLINE static Words run_of(const short* source, int available) {
    return Words(_mm512_maskz_loadu_epi16(available >= kPairBlock ? ~0u : (1u << available) - 1, source));
  }

  // One block of keys by one of channels. Each lane of a run holds an even and an odd channel, which part ways.
  void turn_values(const short* const* rows, int key, int dim, int available) {
    for (int odd = 0; odd < 2; ++odd) {
      Floats square[kLanes];
      FUSEDOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const int own = key + 2 * i;
        const Words a = run_of(rows[own] + dim, own < count ? available : 0);
        const Words b = run_of(rows[own + 1] + dim, own + 1 < count ? available : 0);
        square[i] = Floats(odd ? a >> 16 | (b & 0xffff0000u) : (a & 0xffff) | b << 16);
      }
      transpose(square);
      FUSEDOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) values_[dim + 2 * i + odd][key / kPairBlock] = Words(square[i]);
    }
  }

  Words keys_[kTileKeys * kMaxHeadDim / kPairBlock], values_[kMaxHeadDim][kTileKeys / kPairBlock];
  int key_pairs_;
};

template <class Pairs>
class PairPanel : public QueryPanel {
 public:
  using Tile = PairTile;
  static constexpr int kSlots = 4;  // turning V costs as much as one slot's products

  void start(const AttentionProblem& problem, const Head& head, int first_query) {
    QueryPanel::start(problem, head, first_query);
    pair_up(query_pairs_, queries_, 0, problem.head_dim);
    for (int dim = problem.value_dim; dim < whole_blocks(problem.value_dim); ++dim)
      output_[dim][0] = output_[dim][1] = Floats{};
  }

  void absorb(const PairTile& tile) {
    const AttentionProblem& problem = *problem_;
    PanelRow scores[kTileKeys], shrink;
    int from = 0, skipped = 0, keys = 0;  // the whole blocks around the visible keys, and where those start
    const auto [begin, end] = score(scores, tile, nullptr, [&](Keys visible, float scale) {
      skipped = (visible.begin - tile.first) % kPairBlock;
      from = visible.begin - tile.first - skipped;
      keys = whole_blocks(skipped + visible.end - visible.begin);
      Pairs::multiply(scores, tile.keys(from), keys, query_pairs_, whole_blocks(problem.head_dim));
      for (int key = 0; key < visible.end - visible.begin; ++key) {
        for (int v = 0; v < kPanelVectors; ++v) scores[key][v] = scores[skipped + key][v] * scale;
      }
    });
    if (begin >= end) return;

    weigh(scores, end - begin, shrink);
    drop(scores, tile, begin, end);
    PairRow weights[kTileKeys / 2];
    pair_up(weights, scores, skipped, end - begin);
    for (int v = 0; v < kPanelVectors; ++v) {
      if (_mm512_cmp_ps_mask(shrink[v], splat(1.f), _CMP_NEQ_UQ) == 0) continue;
      for (int dim = 0; dim < problem.value_dim; ++dim) output_[dim][v] *= shrink[v];
    }
    Pairs::template multiply<true>(output_, tile.values(from), whole_blocks(problem.value_dim), weights, keys);
  }

 private:
  // `count` rows, with `skipped` rows of zeros before them, and more after them up to a whole block.
  static void pair_up(PairRow* pairs, const PanelRow* rows, int skipped, int count) {
    const auto row = [&](int index, int v) { return unsigned(index) < unsigned(count) ? rows[index][v] : Floats{}; };
    for (int i = 0; i < whole_blocks(skipped + count); i += 2) {
      for (int v = 0; v < kPanelVectors; ++v) pairs[i / 2][v] = paired(row(i - skipped, v), row(i + 1 - skipped, v));
    }
  }

  PairRow query_pairs_[kMaxHeadDim / 2];
};

template <class Pairs>
void attention_in_pairs(const AttentionProblem& problem, Index begin, Index end) {
  if (problem.q.dtype != Dtype::kBFloat16) return attention<QueryPanel>(problem, begin, end);
  [[maybe_unused]] const Pairs in_use;
  attention<PairPanel<Pairs>>(problem, begin, end);
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
