// The rows that skip_padding keeps of a [batch, length] of tokens, numbered in their order.
#pragma once

#include "common/types.h"

namespace fusedops {

struct KeptRowsProblem {
  const unsigned char* kept;  // for each token, or null to keep all
  int tokens, length;
  Index *samples, *positions;  // of each kept row
  Index* slots;                // each token's row, or for a skipped token the last kept one's
  int* offsets;                // the row at which each sample starts, and then the count

  FUSEDOPS_INLINE bool keeps(int token) const { return kept == nullptr || kept[token] != 0; }

  // `count` of the tokens up to this one, itself included, are kept.
  FUSEDOPS_INLINE void place(int token, int count) const {
    const int sample = token / length, position = token % length;
    slots[token] = count - 1;
    if (keeps(token)) samples[count - 1] = sample, positions[count - 1] = position;
    if (token == 0) offsets[0] = 0;
    if (position == length - 1) offsets[sample + 1] = count;
  }
};

}  // namespace fusedops
