// Reduces a boolean mask to a MaskPlan.
#pragma once

#include "common/mask_plan.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// Packs one query's `count` keys of a block, and returns the block flags that they raise.
inline MaskPlan::Flags pack_block(unsigned* words, const unsigned char* keys, Index stride, int count) {
  unsigned packed[MaskPlan::kBlockWords] = {};
  int visible = 0;
  if (stride == 1 && count == MaskPlan::kBlockKeys) {
    for (int group = 0; group < MaskPlan::kBlockKeys / 8; ++group) {
      for (int word = 0; word < MaskPlan::kBlockWords; ++word) {
        const unsigned char* pair = keys + 8 * group + 2 * word;
        packed[word] |= (unsigned(pair[0] != 0) | unsigned(pair[1] != 0) << 1) << 2 * group;
      }
    }
  } else {
    for (int key = 0; key < count; ++key) {
      packed[MaskPlan::word_of(key)] |= unsigned(keys[key * stride] != 0) << MaskPlan::bit_of(key);
    }
  }
  for (int word = 0; word < MaskPlan::kBlockWords; ++word) visible += __builtin_popcount(words[word] = packed[word]);
  return (visible > 0 ? MaskPlan::kSomeVisible : 0) | (visible < count ? MaskPlan::kSomeHidden : 0);
}

// The same for packed rows, whose entries are first looked up by position.
inline MaskPlan::Flags pack_packed_block(unsigned* words, const MaskPlanProblem& problem, Index matrix, int query,
                                         int first_key) {
  const int index = matrix / problem.plan.heads, head = matrix % problem.plan.heads;
  const MaskPlanProblem::Sample rows = problem.sample(index);
  const int count = query < rows.count ? clamped(rows.count - first_key, 0, MaskPlan::kBlockKeys) : 0;
  unsigned char keys[MaskPlan::kBlockKeys];
  for (int key = 0; key < count; ++key) keys[key] = problem.shows(index, rows, head, query, first_key + key);
  return pack_block(words, keys, 1, count);
}

inline void plan_mask(const MaskPlanProblem& problem, Index begin, Index end) {
  const MaskPlan& plan = problem.plan;
  const Strided& mask = problem.mask;
  for (Index item = begin; item < end; ++item) {
    const Index matrix = item / plan.query_blocks();
    const int first_query = item % plan.query_blocks() * MaskPlan::kBlockQueries;
    MaskPlan::Flags* flags = plan.blocks_of(matrix, first_query);
    __builtin_memset(flags, 0, plan.key_blocks * sizeof(*flags));
    for (int query = first_query; query < lesser(first_query + MaskPlan::kBlockQueries, plan.queries); ++query) {
      for (int block = 0; block < plan.key_blocks; ++block) {
        const int key = block * MaskPlan::kBlockKeys;
        unsigned* words = plan.bits_of(matrix, query) + MaskPlan::word_of(key);
        if (problem.offsets != nullptr) {
          flags[block] |= pack_packed_block(words, problem, matrix, query, key);
          continue;
        }
        const auto* keys = static_cast<const unsigned char*>(mask.data) +
                           mask.offset(matrix / plan.heads, matrix % plan.heads, query, key);
        flags[block] |= pack_block(words, keys, mask.strides[3], lesser(MaskPlan::kBlockKeys, problem.keys - key));
      }
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
