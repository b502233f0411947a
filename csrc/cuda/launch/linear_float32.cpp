#include "cuda/launch/linear_float32.h"

#include <algorithm>

#include "cuda/launch/alignment.h"
#include "cuda/launch/linear_maps.h"
#include "cuda/launch/linear_tiles.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kFloat32 = {"linear/float32_hopper.cuh", "fusedops_linear_float32_hopper"};

// Three sums of 96 columns fill the registers.
constexpr int kTileRows = 128, kWide = 96, kNarrow = 64;

Index tiles_of(const LinearGroup& group, int columns) {
  const LinearProblem& problem = group.parts[0];
  return ceil_div<Index>(problem.epilogue.rows, kTileRows) * group.tiles(problem.is_gated() ? columns / 2 : columns);
}

// An H100's time for each input, in units in which the library takes kLibraryCost for each result that an SM makes.
float cost(const LinearGroup& group, int columns, const Card& card) {
  constexpr int kFixedColumns = 16;
  return ceil_div<Index>(tiles_of(group, columns), card.sms) * kTileRows * float(columns + kFixedColumns);
}

constexpr float kLibraryCost = 3.6f;

int columns_for(const LinearGroup& group, const Card& card) {
  return cost(group, kNarrow, card) < cost(group, kWide, card) ? kNarrow : kWide;
}

bool reads_whole_runs(const LinearProblem& part) {
  constexpr int kRun = kWidestAccess / sizeof(float);
  const int width = part.weight_transposed ? part.epilogue.columns : part.depth;
  return part.x.dtype == Dtype::kFloat32 && part.weight.dtype == Dtype::kFloat32 &&
         widest_vector(kRun, width, {part.x, part.weight, part.up_weight}) == kRun;
}

int vector_for(const LinearGroup& group) {
  const auto in_pairs = [](const LinearProblem& part) {
    const EpilogueProblem& after = part.epilogue;
    const Rows bias = {after.bias.data, 0, after.bias.dtype};
    return widest_vector(2, after.columns, {after.y, bias, after.up, after.residual, after.before}) == 2;
  };
  return all_parts(group, in_pairs) ? 2 : 1;
}

}  // namespace

bool suits_float32(const LinearGroup& group, const Card& card) {
  // Shorter sums are more accurate in the library's fp32, which rounds them only a few times.
  constexpr int kLeastDepth = 128, kMaxDepth = 1 << 29;
  constexpr Index kMaxRows = 1 << 30;
  const LinearProblem& problem = group.parts[0];
  if (!card.has_wgmma() || group.allows_tf32 || group.gain.dtype != Dtype::kNone || group.term_count > 0 ||
      group.backward.is_on() || group.rotation.head_dim > 0 || problem.depth < kLeastDepth ||
      problem.depth > kMaxDepth || problem.epilogue.rows > kMaxRows || !all_parts(group, reads_whole_runs)) {
    return false;
  }
  const float results = float(problem.epilogue.rows) * group.tiles(1) * (problem.is_gated() ? 2 : 1);
  return cost(group, columns_for(group, card), card) < kLibraryCost * results / card.sms;
}

Variant float32_variant(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  return {kFloat32,
          3 * kWarpgroupSize,
          kHopperSharedBytes,
          {{"kTileM", kTileRows},
           {"kTileN", columns_for(group, card)},
           {"kTransposed", problem.weight_transposed},
           {"kSiblings", group.count > 1},
           {"kActivation", problem.epilogue.activation},
           {"kGated", problem.is_gated()},
           {"kVector", vector_for(group)}}};
}

void launch_float32(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives) {
  const LinearProblem& problem = group.parts[0];
  const Float32LinearParams params = {map_matrix(stream, problem.x, problem.epilogue.rows, problem.depth, kTileRows),
                                      group};
  const Index tiles = tiles_of(group, columns_for(group, stream.card()));
  stream.launch(float32_variant(group, stream.card()), std::min<Index>(tiles, stream.card().sms), params, relatives);
}

}  // namespace fusedops::cuda
