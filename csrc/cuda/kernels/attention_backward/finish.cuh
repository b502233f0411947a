// After Hopper's backward: one slot's dq sums are scaled, rounded and stored, a piece by each warpgroup.
#pragma once

#include "attention/output.cuh"
#include "attention_backward/sums.cuh"
#include "ptx/launch.cuh"

namespace fusedops {

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_attention_backward_finish(const __grid_constant__ BackwardParams params) {
  wait_for_previous_kernel();
  const AttentionProblem& problem = params.common.problem;
  const WorkTile work = work_tile(params.common, gridDim.x - 1 - blockIdx.x);  // the latest sums are still in L2
  if (work.is_spare()) return;
  const int slot =
      params.terms.first_slot(Config::kPacked, problem.heads, work.sample, work.head, work.sequence.first_query) +
      work.first_query / Config::kTileQ;
  const float* sums = params.terms.dq_sums + Index(slot) * kDqSlotFloats + threadIdx.x / kWarpSize * kDqWarpFloats;

  DqPiece dq;
#pragma unroll
  for (int i = 0; i < kBoxColumns / 2; i += 4) {
    const auto four = Vector<Dtype::kFloat32, 4>::load(sums, dq_place(i));
#pragma unroll
    for (int j = 0; j < 4; ++j) dq[i + j] = four[j];
  }
  const int warpgroup = threadIdx.x / kWarpgroupSize, warp = threadIdx.x % kWarpgroupSize / kWarpSize;
  store_scaled(params.results[0], work, work.first_query + dq_first_query(warpgroup) + warp * kFragmentRows,
               problem.head_dim, dq, problem.scale, dq_first_channel(warpgroup));
}

}  // namespace fusedops
