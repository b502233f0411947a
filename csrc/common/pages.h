// K and V in pages: tensors of [pages, heads, page_size, dim], and a table that lists each sequence's pages.
#pragma once

#include "common/types.h"

namespace fusedops {

// The indices of a token's row. Packed tensors have a stride of zero between samples, and in paged ones the page takes
// the sample's place.
struct Place {
  int token, head, sample;

  FUSEDOPS_INLINE constexpr Index offset_in(const Strided& tensor) const { return tensor.offset(sample, head, token); }
};

struct Pages {
  static constexpr int kSizeStep = 16;  // any size will do if each sequence has a single page

  const int* table;  // [sequences, width], or null without pages
  Index table_stride;
  int width, size, count;

  FUSEDOPS_INLINE constexpr int capacity() const { return width * size; }

  // As the table has it, for a key below the capacity.
  FUSEDOPS_INLINE constexpr int entry(int sequence, int key) const {
    return table[sequence * table_stride + unsigned(key) / unsigned(size)];
  }

  // Clamped, since a GPU cannot check the table first.
  FUSEDOPS_INLINE constexpr Place place(int sequence, int head, int key) const {
    return {int(unsigned(key) % unsigned(size)), head, clamped(entry(sequence, key), 0, count - 1)};
  }
};

}  // namespace fusedops
