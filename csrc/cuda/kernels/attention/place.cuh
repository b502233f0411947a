// Where a tile of K or V lies in its tensor.
#pragma once

#include "common/attention.h"

namespace fusedops {

// Config::kPageRows is how many keys, from a multiple of it on, are sure to lie in one page.
constexpr bool kPaged = Config::kPageRows > 0;

// Every forward kernel finds K and V through this. Keys past a paged sequence's end have no page, and give its last
// rows.
FUSEDOPS_INLINE Place key_value_place(const AttentionProblem& problem, const Sequence& sequence, int sample,
                                      int kv_head, int key) {
  if constexpr (kPaged) {
    constexpr int kRows = greater(Config::kPageRows, 1);
    return problem.pages.place(sample, kv_head, key < sequence.keys ? key : (sequence.keys - 1) / kRows * kRows);
  } else {
    return {sequence.first_key + key, kv_head, Config::kPacked ? 0 : sample};
  }
}

}  // namespace fusedops
