// Dropout as a function of a seed and a place, so that a backward pass rebuilds the mask instead of storing it.
#pragma once

#include "common/types.h"

namespace fusedops {

struct Dropout {
  static constexpr int kDrawBits = 16;
  static constexpr int kDraws = 8;  // from one counter

  const unsigned long long* seed;  // on the op's device, so that a CUDA graph can renew it; null without dropout
  unsigned threshold;              // a draw below this drops its element
  float scale;                     // of the elements that stay, or 1

  FUSEDOPS_INLINE constexpr bool is_on() const { return seed != nullptr; }

  // A bit for each of eight elements, set if it stays. The generator is Philox 4x32-10 (Salmon and others, 2011).
  FUSEDOPS_INLINE unsigned kept(unsigned long long key, unsigned c0, unsigned c1, unsigned c2, unsigned c3) const {
    constexpr unsigned long long kMultipliers[2] = {0xd2511f53, 0xcd9e8d57};
    constexpr unsigned kKeySteps[2] = {0x9e3779b9, 0xbb67ae85}, kRounds = 10;
    FUSEDOPS_UNROLL
    for (unsigned round = 0; round < kRounds; ++round) {
      const unsigned long long first = kMultipliers[0] * c0, second = kMultipliers[1] * c2;
      c0 = unsigned(second >> 32) ^ c1 ^ (unsigned(key) + round * kKeySteps[0]);
      c2 = unsigned(first >> 32) ^ c3 ^ (unsigned(key >> 32) + round * kKeySteps[1]);
      c1 = unsigned(second);
      c3 = unsigned(first);
    }
    const unsigned words[4] = {c0, c1, c2, c3};
    unsigned bits = 0;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kDraws; ++i) {
      const unsigned draw = i % 2 ? words[i / 2] >> kDrawBits : words[i / 2] % (1 << kDrawBits);
      if (draw >= threshold) bits |= 1u << i;
    }
    return bits;
  }

  // From bit 0 on: the elements of a row from `column` to the next multiple of eight.
  FUSEDOPS_INLINE unsigned kept_in_row(Index row, unsigned column) const {
    return kept(*seed, column / kDraws, unsigned(row), unsigned(row >> 32), 0) >> column % kDraws;
  }

  // Attention's weights go in squares of 16 x 16. One counter serves what a tensor core gives one lane of a square:
  // the query `row` (0 to 7) in bits 0 to 3 and `row + 8` in bits 4 to 7, each with the keys 2 * pair + {0, 1, 8, 9}.
  static constexpr int kSquare = 16;

  FUSEDOPS_INLINE unsigned kept_in_square(unsigned long long key, int sample, int head, unsigned first_query,
                                          unsigned first_key, int row, int pair) const {
    return kept(key, first_key / kSquare * 4 + pair, first_query / kSquare * 8 + row, head, sample);
  }
};

}  // namespace fusedops
