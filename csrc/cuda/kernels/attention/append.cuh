// Appends to a paged cache. A warp moves one head of one token.
#pragma once

#include "common/append.h"
#include "launch_params.h"
#include "ptx/convert.cuh"
#include "ptx/launch.cuh"
#include "ptx/math.cuh"

namespace fusedops {

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_attention_append(const __grid_constant__ AppendProblem problem) {
  constexpr Dtype kType = Config::kType, kTable = Config::kTable;
  wait_for_previous_kernel();
  const Index item = Index(blockIdx.x) * (Config::kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const Index sample = item / problem.sample_moves(), index = item % problem.sample_moves();
  if (sample >= problem.batch) return;
  if (index == 0 && lane_index() == 0) problem.new_lengths[sample] = problem.length(sample) + problem.tokens;

  const AppendProblem::Move move = problem.move(sample, index);
  const auto* from = static_cast<const Element<kType>*>(move.from);
  auto* to = static_cast<Element<kType>*>(move.to);
  for (int pair = lane_index(); pair < move.pairs; pair += kWarpSize) {
    const auto entry = [&](const Rows& table) {
      return to_float<kTable>(static_cast<const Element<kTable>*>(table.data)[move.position * table.stride + pair]);
    };
    const float cos = entry(problem.cos), sin = entry(problem.sin);
    const float a = to_float<kType>(from[problem.first_of(pair)]), b = to_float<kType>(from[problem.second_of(pair)]);
    to[problem.first_of(pair)] = from_float<kType>(a * cos - b * sin);
    to[problem.second_of(pair)] = from_float<kType>(b * cos + a * sin);
  }
  for (int channel = 2 * move.pairs + lane_index(); channel < move.channels; channel += kWarpSize) {
    to[channel] = from[channel];
  }
}

}  // namespace fusedops
