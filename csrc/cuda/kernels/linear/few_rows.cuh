// Linear for up to 16 rows, at the speed at which the weights arrive. A block makes 16 columns, and its warps split the
// depth.
//
// The weights are the tensor cores' A operand and x is B, both loaded straight into registers, 16 bytes a lane. That
// deals out the depth in another order than the instruction's, which a sum does not mind if both operands agree.
#pragma once

#include "linear/activation.cuh"
#include "ptx/launch.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "tiles/fragment.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Scalar = Element<Config::kType>;
constexpr int kRun = 8;  // elements in one load
using Run = Vector<Config::kType, kRun>;

constexpr int kWarps = Config::kThreads / kWarpSize, kColumns = FewRowsParams::kBlockColumns;
constexpr int kRowGroups = Config::kRows / 8, kMatrices = Config::kGated ? 2 : 1;
constexpr int kStepDepth = kQuad * kRun;
constexpr int kSteps = 8 / kMatrices;  // loaded together, which puts 16 loads a lane in flight

using Sums = float[kMatrices][kRowGroups][4];

FUSEDOPS_INLINE const Scalar* row_of(const Rows& matrix, Index row) {
  return static_cast<const Scalar*>(matrix.data) + row * matrix.stride;
}

// A column past the last reads the last.
FUSEDOPS_INLINE const Scalar* weights_of(const LinearProblem& problem, int matrix, int column) {
  return row_of(matrix == 0 ? problem.weight : problem.up_weight, min(column, problem.epilogue.columns - 1));
}

// For each row of x, the factor that brings its mean square to one.
FUSEDOPS_INLINE void find_normalisers(float* factors, const LinearProblem& problem, float eps) {
  for (int row = threadIdx.x / kWarpSize; row < problem.epilogue.rows; row += kWarps) {
    float squares = 0.f;
#pragma unroll 8
    for (int depth = lane_index() * kRun; depth < problem.depth; depth += kWarpSize * kRun) {
      const Run x = Run::load(row_of(problem.x, row), depth);
#pragma unroll
      for (int i = 0; i < kRun; ++i) squares = fmaf(x[i], x[i], squares);
    }
    squares = lane_sum<kWarpSize>(squares);
    if (lane_index() == 0) factors[row] = rsqrtf(squares / problem.depth + eps);
  }
  __syncthreads();
}

FUSEDOPS_INLINE Run load_input(const LinearGroup& group, const float* factors, int row, int depth) {
  const LinearProblem& problem = group.parts[0];
  if (row >= problem.epilogue.rows || depth >= problem.depth) return {};
  const Run x = Run::load(row_of(problem.x, row), depth);
  if constexpr (!Config::kNormalises) return x;
  const Run gain = Run::load(group.gain.data, depth);
  float values[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = x[i] * factors[row] * (gain[i] + group.gain_offset);
  return Run::round(values);
}

// This warp's share of the depth.
FUSEDOPS_INLINE void multiply(Sums& sums, const LinearGroup& group, const LinearProblem& problem, int column,
                              const float* factors) {
  constexpr int kWarpDepth = kSteps * kStepDepth;
  for (int start = threadIdx.x / kWarpSize * kWarpDepth; start < problem.depth; start += kWarps * kWarpDepth) {
    const auto depth_of = [&](int step) { return start + step * kStepDepth + lane_in_quad() * kRun; };
    uint4 weights[kSteps][kMatrices][2];
#pragma unroll
    for (int i = 0; i < 2 * kMatrices * kSteps; ++i) {
      const int step = i % kSteps, half = i / kSteps % 2, matrix = i / kSteps / 2;
      weights[step][matrix][half] = load_once(
          weights_of(problem, matrix, column + lane_row() + 8 * half) + depth_of(step), depth_of(step) < problem.depth);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int rows = 0; rows < kRowGroups; ++rows) {
        const Run x = load_input(group, factors, 8 * rows + lane_row(), depth_of(step));
#pragma unroll
        for (int matrix = 0; matrix < kMatrices; ++matrix) {
          const auto& [upper, lower] = weights[step][matrix];
          const u32 a[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
          mma<Config::kType>(sums[matrix][rows], a[0], x.units[0], x.units[1]);
          mma<Config::kType>(sums[matrix][rows], a[1], x.units[2], x.units[3]);
        }
      }
    }
  }
}

// Adds up the warps' shares. One thread then takes each result through the epilogue.
FUSEDOPS_INLINE void finish(const Sums& sums, const EpilogueProblem& after, int first_column) {
  __shared__ float shares[kWarps][kMatrices][Config::kRows][kColumns];
#pragma unroll
  for (int i = 0; i < 4 * kRowGroups * kMatrices; ++i) {
    const int value = i % 4, rows = i / 4 % kRowGroups, matrix = i / 4 / kRowGroups;
    shares[threadIdx.x / kWarpSize][matrix][8 * rows + 2 * lane_in_quad() + value % 2]
          [lane_row() + 8 * half_of(value)] = sums[matrix][rows][value];
  }
  __syncthreads();

  const int own = threadIdx.x % kColumns, column = first_column + own;
  for (int row = threadIdx.x / kColumns; row < after.rows && column < after.columns;
       row += Config::kThreads / kColumns) {
    const auto added = [&](const Rows& operand, int at) {
      return operand.data ? to_float<Config::kType>(row_of(operand, at)[column]) : 0.f;
    };
    const float bias = added(after.bias, 0), residual = added(after.residual, row);
    float totals[kMatrices] = {};
#pragma unroll
    for (int i = 0; i < kWarps * kMatrices; ++i)
      totals[i % kMatrices] += shares[i / kMatrices][i % kMatrices][row][own];
    float y = activate<Config::kActivation, Config::kType>(totals[0] + bias);
    if constexpr (Config::kGated) y *= totals[kMatrices - 1];
    const_cast<Scalar*>(row_of(after.y, row))[column] = from_float<Config::kType>(y + residual);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, FewRowsParams::kResidentThreads / Config::kThreads)
    fusedops_linear_few_rows(const __grid_constant__ FewRowsParams params) {
  const LinearGroup& group = params.group;
  const auto [part, column] = group.tile(blockIdx.x, kColumns);
  const LinearProblem& problem = group.parts[part];

  // The weights start on their way while the previous kernel ends, which keeps memory busy across the gap.
  if constexpr (kArch >= 90) {
    if (blockIdx.x < params.prefetching_blocks && threadIdx.x < kMatrices * kColumns) {
      prefetch_to_l2(weights_of(problem, threadIdx.x / kColumns, column + threadIdx.x % kColumns),
                     params.prefetch_bytes);
    }
  }
  wait_for_previous_kernel();

  __shared__ float factors[Config::kRows];
  if constexpr (Config::kNormalises) find_normalisers(factors, problem, group.eps);
  Sums sums = {};
  multiply(sums, group, problem, column, factors);
  finish(sums, problem.epilogue, column);
}

}  // namespace fusedops
