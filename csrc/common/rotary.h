#pragma once

#include "common/types.h"

namespace fusedops {

// q or k. The tables are broadcast to its shape, and `out` may be `in`.
struct RotaryOperand {
  Strided in, out, cos, sin;
  int sizes[3];  // the axes before the channels, slowest in memory first

  FUSEDOPS_INLINE constexpr Index rows() const { return Index(sizes[0]) * sizes[1] * sizes[2]; }
};

// A pair (a, b) becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b). Channels past the pairs pass through.
struct RotaryProblem {
  RotaryOperand operands[2];
  int channels, pairs;
  bool interleaved;  // a pair is channels (2i, 2i + 1) rather than (i, i + pairs)
  bool per_channel;  // the tables hold an entry for each channel rather than one for each pair
};

}  // namespace fusedops
