// The index tensors of packed and paged attention. Only the CPU can look at their values without stalling a stream.
#pragma once

#include "common/pages.h"
#include "ops/call.h"

namespace fusedops::ops {

// The caller's bound on the length of a sequence.
struct Longest {
  const char* name;
  Index tokens;
};

inline const int* ints_of(const Operand& operand) { return static_cast<const int*>(operand.data); }

// Each of these replaces the operand by a copy if its last axis is not dense.
void check_offsets(const Call& call, Operand& offsets, int tokens, Longest longest);
void check_counts(const Call& call, Operand& counts, int sequences);

// For a pool of [pages, page_size, heads, dim].
Pages checked_pages(const Call& call, Operand& table, const Operand& pool, int sequences);

// On the CPU: the keys of a sequence from `first` up to `end` have pages.
void require_pages(const Call& call, const Pages& pages, const Operand& table, int sequence, Index first, Index end);

}  // namespace fusedops::ops
