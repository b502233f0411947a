// Reduces a boolean mask to a MaskPlan. A thread block covers one block of the plan, and each thread makes one word.
#pragma once

#include "common/mask_plan.h"
#include "ptx/convert.cuh"
#include "ptx/launch.cuh"

namespace fusedops {

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_attention_plan(const __grid_constant__ MaskPlanProblem problem) {
  wait_for_previous_kernel();
  const MaskPlan& plan = problem.plan;
  const int key_block = blockIdx.x % plan.key_blocks, block_row = blockIdx.x / plan.key_blocks;
  const int matrix = block_row / plan.query_blocks();
  const int first_query = block_row % plan.query_blocks() * MaskPlan::kBlockQueries;
  const int query = first_query + threadIdx.x / MaskPlan::kBlockWords;
  const int first_key = key_block * MaskPlan::kBlockKeys + threadIdx.x % MaskPlan::kBlockWords * 2;

  u32 visible = 0, present = 0;
  if constexpr (Config::kPacked) {
    const int index = matrix / plan.heads;
    const MaskPlanProblem::Sample rows = problem.sample(index);
    for (int bit = 0; bit < 32 && query < min(plan.queries, rows.count); ++bit) {
      const int key = first_key + bit / 2 * 8 + bit % 2;
      if (key >= rows.count) break;
      visible |= u32(problem.shows(index, rows, matrix % plan.heads, query, key)) << bit;
      present |= 1u << bit;
    }
  } else if (query < plan.queries) {
    const unsigned char* row = static_cast<const unsigned char*>(problem.mask.data) +
                               problem.mask.offset(matrix / plan.heads, matrix % plan.heads, query);
#pragma unroll
    for (int bit = 0; bit < 32; bit += 2) {
      const int key = first_key + bit * 4;
      const u32 in_range = (key < problem.keys) | (key + 1 < problem.keys) << 1;
      u32 first = 0, second = 0;
      if constexpr (Config::kInPairs) {
        const u32 pair = in_range ? *reinterpret_cast<const unsigned short*>(row + key) : 0;
        first = pair & 0xff;
        second = pair >> 8;
      } else {
        if (in_range & 1) first = row[key * problem.mask.strides[3]];
        if (in_range & 2) second = row[(key + 1) * problem.mask.strides[3]];
      }
      visible |= (u32(first != 0) | u32(second != 0) << 1) << bit;
      present |= in_range << bit;
    }
  }
  if (query < plan.queries) plan.bits_of(matrix, query)[MaskPlan::word_of(first_key)] = visible;

  const bool some_visible = __syncthreads_or(visible != 0), some_hidden = __syncthreads_or(visible != present);
  if (threadIdx.x == 0) {
    plan.blocks_of(matrix, first_query)[key_block] =
        (some_visible ? MaskPlan::kSomeVisible : 0) | (some_hidden ? MaskPlan::kSomeHidden : 0);
  }
}

}  // namespace fusedops
