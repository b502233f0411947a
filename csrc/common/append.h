// Adds new keys and values to a paged cache. With tables it rotates the keys on their way, and the queries too.
#pragma once

#include "common/pages.h"

namespace fusedops {

struct AppendProblem {
  Strided q, k, v;                    // [batch, heads, tokens, dim] with a dense last axis
  Strided rotated, k_cache, v_cache;  // where each goes
  int batch, heads, kv_heads, queries, tokens, head_dim, value_dim;  // no queries without tables

  Pages pages;
  const int* lengths;  // of each sequence before
  int* new_lengths;

  Rows cos, sin;  // [positions, pairs]
  int positions, pairs;
  bool interleaved;
  bool queries_advance;  // if not, every query stands at its sequence's old length

  // One head of one token. An absent `to` drops it.
  struct Move {
    const void* from;
    void* to;
    int channels, pairs, position;
  };

  FUSEDOPS_INLINE constexpr Index query_moves() const { return Index(queries) * heads; }
  FUSEDOPS_INLINE constexpr Index sample_moves() const { return query_moves() + Index(2) * tokens * kv_heads; }

  FUSEDOPS_INLINE constexpr int length(int sample) const { return clamped(lengths[sample], 0, pages.capacity()); }

  // A GPU cannot check the lengths and the table first, so a token that has no place in the cache is dropped.
  FUSEDOPS_INLINE Move move(int sample, Index index) const {
    if (index < query_moves()) {
      const Place own = {int(index / heads), int(index % heads), sample};
      const int position = length(sample) + (queries_advance ? own.token : 0);
      return {at(q, own), at(rotated, own), head_dim, pairs, lesser(position, positions - 1)};
    }
    index -= query_moves();
    const bool is_value = index % 2;
    const Place own = {int(index / 2 / kv_heads), int(index / 2 % kv_heads), sample};
    const int key = length(sample) + own.token;
    if (lengths[sample] < 0 || key >= pages.capacity()) return {};
    const Place place = pages.place(sample, own.head, key);
    if (place.sample != pages.entry(sample, key)) return {};
    if (is_value) return {at(v, own), at(v_cache, place), value_dim};
    return {at(k, own), at(k_cache, place), head_dim, pairs, lesser(key, positions - 1)};
  }

  FUSEDOPS_INLINE constexpr int first_of(int pair) const { return interleaved ? 2 * pair : pair; }
  FUSEDOPS_INLINE constexpr int second_of(int pair) const { return interleaved ? 2 * pair + 1 : pairs + pair; }

 private:
  FUSEDOPS_INLINE static void* at(const Strided& tensor, Place place) {
    return static_cast<char*>(tensor.data) + place.offset_in(tensor) * size_of(tensor.dtype);
  }
};

}  // namespace fusedops
