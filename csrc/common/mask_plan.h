// A boolean attention mask, reduced once so that every layer can skip what it hides.
#pragma once

#include "common/types.h"

namespace fusedops {

// A block is 64 queries by 128 keys. `blocks` holds the flags of each, and `bits` four words for each query of
// each block. An axis that the mask broadcasts has one entry.
struct MaskPlan {
  static constexpr int kBlockQueries = 64;
  static constexpr int kBlockKeys = 128;
  static constexpr int kBlockWords = kBlockKeys / 32;

  using Flags = unsigned short;
  static constexpr Flags kSomeVisible = 1, kSomeHidden = 2;

  unsigned* bits;  // [batch, heads, queries, key_blocks * kBlockWords]
  Flags* blocks;   // [batch, heads, ceil(queries / kBlockQueries), key_blocks]
  int batch, heads, queries, key_blocks;

  // Keys are dealt to a block's four words two at a time. That is how tensor cores deal the columns of a product to
  // the four threads of a row, so each thread finds all of its keys in one word.
  FUSEDOPS_INLINE static constexpr int word_of(int key) { return key / kBlockKeys * kBlockWords + key % 8 / 2; }
  FUSEDOPS_INLINE static constexpr int bit_of(int key) { return key % kBlockKeys / 8 * 2 + key % 2; }

  FUSEDOPS_INLINE constexpr int query_blocks() const { return ceil_div(queries, kBlockQueries); }

  FUSEDOPS_INLINE constexpr Index matrix_of(int sample, int head) const {
    return Index(lesser(sample, batch - 1)) * heads + lesser(head, heads - 1);
  }

  // A query past the end reads the last one's entry, which also serves a mask that broadcasts over queries.
  FUSEDOPS_INLINE constexpr unsigned* bits_of(Index matrix, int query) const {
    return bits + (matrix * queries + lesser(query, queries - 1)) * (key_blocks * kBlockWords);
  }

  FUSEDOPS_INLINE constexpr Flags* blocks_of(Index matrix, int query) const {
    return blocks + (matrix * query_blocks() + lesser(query, queries - 1) / kBlockQueries) * key_blocks;
  }
};

struct MaskPlanProblem {
  Strided mask;  // one byte an element: [batch, heads, queries, keys]
  int keys;
  MaskPlan plan;

  // To plan over packed rows: `batch + 1` offsets into `positions`, which holds each row's place in the mask. The band
  // then hides what lies outside lowest <= key's position - query's position <= highest.
  const int* offsets;
  const Index* positions;
  int packed_rows, lowest, highest;

  struct Sample {
    int first, count;
  };

  // Clamped, since a GPU cannot check the offsets first.
  FUSEDOPS_INLINE constexpr Sample sample(int index) const {
    const int first = clamped(offsets[index], 0, packed_rows);
    return {first, clamped(offsets[index + 1] - first, 0, lesser(keys, packed_rows - first))};
  }

  // For a query and a key below the sample's count.
  FUSEDOPS_INLINE bool shows(int index, Sample rows, int head, int query, int key) const {
    const int from = clamped<int>(positions[rows.first + query], 0, keys - 1),
              to = clamped<int>(positions[rows.first + key], 0, keys - 1);
    return to - from >= lowest && to - from <= highest &&
           static_cast<const unsigned char*>(mask.data)[mask.offset(index, head, from, to)];
  }
};

}  // namespace fusedops
