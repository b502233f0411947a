// Where a tile of tokens lies in its tensor.
#pragma once

#include "common/types.h"

namespace fusedops {

// The indices of a tile's first row. Packed tensors have a stride of zero between samples.
struct Place {
  int token, head, sample;
};

// Every kernel finds K and V through this. `first_key` counts from the sequence's start.
FUSEDOPS_INLINE Place key_value_place(int sample, int kv_head, int sequence_start, int first_key) {
  return {sequence_start + first_key, kv_head, sample};
}

}  // namespace fusedops
