// Merges the splits of decode attention. A block takes one row, and a thread one channel.
#pragma once

#include "attention/partials.cuh"

namespace fusedops {

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_attention_merge(const __grid_constant__ DecodeParams params) {
  const AttentionProblem& problem = params.problem;
  const int index = blockIdx.x / kTileRows, row = blockIdx.x % kTileRows, channel = threadIdx.x;
  wait_for_previous_kernel();
  const RowTile tile(params, index);
  if (row >= tile.count(problem) || channel >= problem.value_dim) return;
  const float* splits = params.partials + Index(index) * params.splits * kTileRows * Partial::row_words(problem);
  Partial::merge(problem, splits, params.splits, row, channel).finish(problem, tile, row, channel);
}

}  // namespace fusedops
