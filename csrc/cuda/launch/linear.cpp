#include <algorithm>

#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kHopper = {"linear/hopper.cuh", "fusedops_linear_hopper"};
constexpr Kernel kEpilogue = {"linear/epilogue.cuh", "fusedops_linear_epilogue"};
constexpr int kEpilogueThreads = 256;

struct Tile {
  int rows, columns;  // the columns of a gated tile are half gate and half up
  bool ping_pong;
  int cluster;
};

constexpr Tile kSmall = {64, 128, true, 1}, kPingPong = {128, 128, true, 2}, kShared = {128, 256, false, 2};

bool is_gated(const LinearProblem& problem) { return problem.up_weight.dtype != Dtype::kNone; }

Index cluster_tiles(const LinearProblem& problem, Tile tile) {
  const int output_columns = is_gated(problem) ? tile.columns / 2 : tile.columns;
  return ceil_div<Index>(problem.epilogue.rows, tile.rows * tile.cluster) *
         ceil_div(problem.epilogue.columns, output_columns);
}

// Few tiles fill the card only if they are small. Ping-pong hides the epilogue, until a long product makes its share so
// small that the tile which moves the fewest bytes wins. A gate halves that share, and a residual's loads need hiding.
Tile tile_for(const LinearProblem& problem, const Card& card) {
  if (problem.epilogue.rows <= kSmall.rows || cluster_tiles(problem, kPingPong) < card.processors) return kSmall;
  const bool is_long = problem.depth >= (is_gated(problem) ? 1024 : 2048);
  return is_long && problem.epilogue.residual.dtype == Dtype::kNone ? kShared : kPingPong;
}

int vector_for(const EpilogueProblem& problem) {
  int vector = kWidestAccess / size_of(problem.y.dtype);
  const auto allows = [&] {
    return problem.columns % vector == 0 && is_aligned(problem.y, vector) && is_aligned(problem.bias, vector) &&
           is_aligned(problem.up, vector) && is_aligned(problem.residual, vector);
  };
  while (vector > 1 && !allows()) vector /= 2;
  return vector;
}

}  // namespace

bool takes_linear(const LinearProblem& problem, const Card& card) {
  constexpr int kMapElements = kWidestAccess / 2;
  constexpr Index kMaxRows = 1 << 30;
  const EpilogueProblem& after = problem.epilogue;
  const bool gains = after.activation != Activation::kNone || is_gated(problem) || after.residual.dtype != Dtype::kNone;
  if (!gains || !card.has_wgmma() || problem.x.dtype == Dtype::kFloat32 || problem.depth == 0 ||
      after.rows > kMaxRows) {
    return false;
  }
  // With few tiles and a long product, the library does better by splitting the depth.
  if (problem.depth > 1024 && 2 * cluster_tiles(problem, kSmall) <= card.processors) return false;
  for (const Rows& mapped : {problem.x, problem.weight, problem.up_weight, after.y}) {
    if (!is_aligned(mapped, kMapElements)) return false;
  }
  return after.columns % kMapElements == 0 && is_aligned(after.bias, 2) && is_aligned(after.residual, 2);
}

Variant linear_variant(const LinearProblem& problem, const Card& card) {
  const Tile tile = tile_for(problem, card);
  const EpilogueProblem& after = problem.epilogue;
  return {kHopper,
          3 * kWarpgroupSize,
          kHopperSharedBytes,
          {{"kType", problem.x.dtype},
           {"kTileM", tile.rows},
           {"kTileN", tile.columns},
           {"kPingPong", tile.ping_pong},
           {"kCluster", tile.cluster},
           {"kTransposed", problem.weight_transposed},
           {"kBias", after.bias.dtype != Dtype::kNone},
           {"kActivation", after.activation},
           {"kGated", is_gated(problem)},
           {"kResidual", after.residual.dtype != Dtype::kNone}}};
}

void linear(const LinearProblem& problem, const Stream& stream) {
  using Params = HopperLinearParams;
  const EpilogueProblem& after = problem.epilogue;
  const Tile tile = tile_for(problem, stream.card());
  const auto map = [&stream](const Rows& matrix, Index rows, Index columns, int box_rows) {
    return stream.tensor_map(matrix.data, columns, {{rows, matrix.stride}}, box_rows);
  };
  const auto weight_map = [&](const Rows& weight) {
    return problem.weight_transposed ? map(weight, problem.depth, after.columns, Params::kWeightBoxRows)
                                     : map(weight, after.columns, problem.depth, Params::kWeightBoxRows);
  };
  const Params params = {map(problem.x, after.rows, problem.depth, tile.rows),
                         weight_map(problem.weight),
                         is_gated(problem) ? weight_map(problem.up_weight) : TensorMap{},
                         map(after.y, after.rows, after.columns, Params::kOutputBoxRows),
                         after.bias.data,
                         after.residual,
                         int(after.rows),
                         after.columns,
                         problem.depth};
  const Index clusters = std::min<Index>(cluster_tiles(problem, tile), stream.card().processors / tile.cluster);
  stream.launch(linear_variant(problem, stream.card()), clusters * tile.cluster, &params);
}

Variant epilogue_variant(const EpilogueProblem& problem) {
  return {kEpilogue,
          kEpilogueThreads,
          0,
          {{"kType", problem.y.dtype},
           {"kVector", vector_for(problem)},
           {"kBias", problem.bias.dtype != Dtype::kNone},
           {"kActivation", problem.activation},
           {"kGated", problem.up.dtype != Dtype::kNone},
           {"kResidual", problem.residual.dtype != Dtype::kNone}}};
}

void epilogue(const EpilogueProblem& problem, const Stream& stream) {
  const Index vectors = problem.rows * (problem.columns / vector_for(problem));
  stream.launch(epilogue_variant(problem), ceil_div<Index>(vectors, kEpilogueThreads), &problem);
}

}  // namespace fusedops::cuda
