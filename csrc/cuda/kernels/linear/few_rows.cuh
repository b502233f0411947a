// Linear for up to 16 rows, at the speed at which the weights arrive. Each block stays on its SM and makes
// tiles of 16 columns, with its warps splitting the depth.
//
// The weights are the tensor cores' A operand and x is B, both loaded straight into registers, 16 bytes a lane. That
// deals out the depth in another order than the instruction's, which a sum does not mind if both operands agree.
// Weights in 8 bits are widened just before their product.
#pragma once

#include "linear/activation.cuh"
#include "linear/input_norm.cuh"
#include "linear/row_terms.cuh"
#include "linear/scales.cuh"
#include "ptx/bytes.cuh"
#include "ptx/launch.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"
#include "tiles/fragment.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kWarps = Config::kThreads / kWarpSize, kColumns = FewRowsParams::kTileColumns;
constexpr int kRowGroups = Config::kRows / 8, kMatrices = Config::kGated ? 2 : 1;
constexpr bool kWidens = is_byte(Config::kStored);
constexpr int kRuns = kWidens ? 2 : 1;  // of x, for one load of weights
constexpr int kStepDepth = kQuad * kRuns * kRun;

// Loaded together: as many as fit the registers.
constexpr int kSteps = kMatrices * kRowGroups == 1 ? 8 / kRuns : kMatrices * kRowGroups == 2 ? 4 : 4 / kRuns;
constexpr int kRoundDepth = kWarps * kSteps * kStepDepth;

using Sums = float[kMatrices][kRowGroups][4];
using Inputs = Run[kSteps][kRowGroups][kRuns];
using Weights = uint4[kSteps][kMatrices][2];

// What a block loads at once: part of the depth of one tile.
class Round {
 public:
  FUSEDOPS_INLINE explicit Round(const FewRowsParams& params) : params_(params) {}

  FUSEDOPS_INLINE bool exists() const { return tile_ < params_.tiles; }
  FUSEDOPS_INLINE bool ends_its_tile() const { return start_ + kRoundDepth >= depth(); }
  FUSEDOPS_INLINE LinearGroup::Tile tile() const { return params_.group.tile(tile_, kColumns); }

  FUSEDOPS_INLINE void advance() {
    tile_ += ends_its_tile() ? gridDim.x : 0;
    start_ = ends_its_tile() ? 0 : start_ + kRoundDepth;
  }

  FUSEDOPS_INLINE int lane_depth(int step) const {
    return start_ + (threadIdx.x / kWarpSize * kSteps + step) * kStepDepth + lane_in_quad() * kRuns * kRun;
  }

  FUSEDOPS_INLINE void load(Weights& weights) const {
#pragma unroll
    for (int row = 0; row < 2 * kMatrices; ++row) {
      const char* source = weights_of(row / 2, lane_row() + 8 * (row % 2));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        weights[step][row / 2][row % 2] =
            load_streaming(source + lane_depth(step) * size_of(Config::kStored), lane_depth(step) < depth());
      }
    }
  }

  // Issued together with the loads of the weights. Otherwise every block would wait for memory twice in a row.
  FUSEDOPS_INLINE void load(Inputs& inputs, const Rows& x) const {
#pragma unroll
    for (int i = 0; i < kSteps * kRowGroups; ++i) {
      const int step = i / kRowGroups, row = 8 * (i % kRowGroups) + lane_row();
      const bool exists = row < params_.group.parts[0].epilogue.rows && lane_depth(step) < depth();
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        inputs[step][i % kRowGroups][run] = exists ? Run::load(row_of(x, row), lane_depth(step) + run * kRun) : Run{};
    }
  }

 private:
  FUSEDOPS_INLINE int depth() const { return params_.group.parts[0].depth; }

  // A column past the last reads the last.
  FUSEDOPS_INLINE const char* weights_of(int matrix, int column) const {
    const LinearProblem& problem = params_.group.parts[tile().part];
    const Rows& weight = matrix == 0 ? problem.weight : problem.up_weight;
    return static_cast<const char*>(weight.data) +
           min(tile().column + column, problem.epilogue.columns - 1) * weight.stride * size_of(Config::kStored);
  }

  const FewRowsParams& params_;
  int tile_ = blockIdx.x, start_ = 0;
};

// Writes the RMSNorm of x to shared memory.
FUSEDOPS_INLINE Rows normalise(const LinearGroup& group) {
  const Rows normalised = {dynamic_shared, group.parts[0].depth};
  normalise_rows<kWarps>(
      group, 0, group.parts[0].depth, [] { __syncthreads(); },
      [&](int row, int depth, const Run& run) { run.store(row_of(normalised, row), depth); });
  __syncthreads();
  return normalised;
}

// The pair of weights with this number, in 16 bits.
FUSEDOPS_INLINE u32 pair_of(const uint4& weights, int pair) {
  const u32 words[] = {weights.x, weights.y, weights.z, weights.w};
  if constexpr (kWidens) return widen_pair<Config::kType, Config::kStored>(words[pair / 2], pair % 2 * 2);
  return words[pair];
}

FUSEDOPS_INLINE void multiply(Sums& sums, const Weights& weights, const Inputs& inputs) {
#pragma unroll
  for (int i = 0; i < kSteps * kMatrices * 2 * kRuns; ++i) {
    const int pair = i % (2 * kRuns) * 2, matrix = i / (2 * kRuns) % kMatrices, step = i / (2 * kRuns) / kMatrices;
    const auto& [upper, lower] = weights[step][matrix];
    const u32 a[4] = {pair_of(upper, pair), pair_of(lower, pair), pair_of(upper, pair + 1), pair_of(lower, pair + 1)};
#pragma unroll
    for (int rows = 0; rows < kRowGroups; ++rows) {
      const u32* b = inputs[step][rows][pair / 4].units + pair % 4;
      mma<Config::kType>(sums[matrix][rows], a, b[0], b[1]);
    }
  }
}

// One thread takes each result of a tile through the epilogue.
class Result {
 public:
  static_assert(Config::kThreads >= Config::kRows * kColumns);

  // Called before the tile's last products, which hide these loads.
  FUSEDOPS_INLINE Result(const LinearGroup& group, LinearGroup::Tile tile, bool is_last)
      : part_(group.parts[tile.part]) {
    const EpilogueProblem& after = part_.epilogue;
    const int row = threadIdx.x / kColumns, column = tile.column + threadIdx.x % kColumns;
    if (row >= after.rows || column >= after.columns) return;
    y_ = row_of(after.y, row) + column;
    if (after.bias.data) bias_ = row_of(after.bias, 0)[column];
    if (after.residual.data) residual_ = row_of(after.residual, row)[column];
#pragma unroll
    for (int matrix = 0; kWidens && matrix < kMatrices; ++matrix) scales_[matrix] = {scales_of(matrix), column};
#pragma unroll
    for (int matrix = 0; is_last && matrix < kMatrices; ++matrix)
      add_terms<1>(terms_ + matrix, group, tile.part + matrix, row, column);
  }

  // Adds up the warps' shares, and clears them.
  FUSEDOPS_INLINE void finish(Sums& sums) const {
    __shared__ float shares[kWarps][kMatrices][Config::kRows * kColumns];
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups * kMatrices; ++i) {
      const int value = i % 4, rows = i / 4 % kRowGroups, matrix = i / 4 / kRowGroups;
      const int row = 8 * rows + 2 * lane_in_quad() + value % 2, column = lane_row() + 8 * half_of(value);
      shares[threadIdx.x / kWarpSize][matrix][row * kColumns + column] = sums[matrix][rows][value];
      sums[matrix][rows][value] = 0.f;
    }
    __syncthreads();
    if (y_ != nullptr) {
      float totals[kMatrices] = {};
#pragma unroll
      for (int i = 0; i < kWarps * kMatrices; ++i)
        totals[i % kMatrices] += shares[i / kMatrices][i % kMatrices][threadIdx.x];
#pragma unroll
      for (int matrix = 0; kWidens && matrix < kMatrices; ++matrix)
        totals[matrix] *= scales_[matrix].value(scales_of(matrix));
#pragma unroll
      for (int matrix = 0; kHasTerms && matrix < kMatrices; ++matrix) totals[matrix] += terms_[matrix];
      float y = activate<Config::kActivation, Config::kType>(totals[0] + to_float<Config::kType>(bias_));
      if constexpr (Config::kGated) y *= totals[kMatrices - 1];
      *y_ = from_float<Config::kType>(y + to_float<Config::kType>(residual_));
    }
    __syncthreads();
  }

 private:
  FUSEDOPS_INLINE const Rows& scales_of(int matrix) const { return matrix == 0 ? part_.scale : part_.up_scale; }

  const LinearProblem& part_;
  ArrivingScale scales_[kMatrices];
  float terms_[kMatrices] = {};
  Scalar* y_ = nullptr;
  Scalar bias_ = 0, residual_ = 0;
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, 2)
    fusedops_linear_few_rows(const __grid_constant__ FewRowsParams params) {
  Round round(params);
  wait_for_previous_kernel();

  const LinearGroup& group = params.group;
  Weights weights;
  round.load(weights);
  const Rows x = Config::kNormalises ? normalise(group) : group.parts[0].x;
  Inputs inputs;
  round.load(inputs, x);
  Sums sums = {};
  while (round.exists()) {
    const Result result(group, round.tile(), round.ends_its_tile());
    multiply(sums, weights, inputs);
    const bool ends = round.ends_its_tile();
    round.advance();
    if (round.exists()) {
      round.load(weights);
      round.load(inputs, x);
    }
    if (ends) result.finish(sums);
  }
}

}  // namespace fusedops
