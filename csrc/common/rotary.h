#pragma once

#include "common/types.h"

namespace fusedops {

// q, k, or a v that is only copied to its cache. The tables are broadcast to its shape, and `out` may be `in`.
struct RotaryOperand {
  Strided in, out, cos, sin;
  int sizes[3];  // the axes before the channels
  int pairs;     // channels past them pass through
  Rows gain;     // if present, each row is first RMS-normalised, and scaled by gain + gain_offset
  bool cached;   // `out` is a cache, and index i of the third axis goes to its row slots[i]

  FUSEDOPS_INLINE constexpr Index rows() const { return Index(sizes[0]) * sizes[1] * sizes[2]; }
};

// A pair (a, b) becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b).
struct RotaryProblem {
  RotaryOperand operands[3];
  int channels;
  bool interleaved;  // a pair is channels (2i, 2i + 1) rather than (i, i + pairs)
  bool per_channel;  // the tables hold an entry for each channel rather than one for each pair
  float eps, gain_offset;
  const Index* slots;
  Index capacity;  // the rows of a cache
};

}  // namespace fusedops
