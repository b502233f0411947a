#include <algorithm>
#include <cstdlib>

#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kHopper = {"linear/hopper.cuh", "fusedops_linear_hopper"};
constexpr Kernel kFewRows = {"linear/few_rows.cuh", "fusedops_linear_few_rows"};
constexpr Kernel kEpilogue = {"linear/epilogue.cuh", "fusedops_linear_epilogue"};
constexpr int kEpilogueThreads = 256;

struct Tile {
  int rows, columns;  // the columns of a gated tile are half gate and half up
  bool ping_pong;
  int cluster;
};

constexpr Tile kSmall = {64, 128, true, 1}, kPingPong = {128, 128, true, 2}, kShared = {128, 256, false, 2};

bool is_gated(const LinearProblem& problem) { return problem.up_weight.dtype != Dtype::kNone; }

int tune(const char* name, int fallback) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : fallback;
}

Index cluster_tiles(const LinearGroup& group, Tile tile) {
  const LinearProblem& problem = group.parts[0];
  return ceil_div<Index>(problem.epilogue.rows, tile.rows * tile.cluster) *
         group.tiles(is_gated(problem) ? tile.columns / 2 : tile.columns);
}

// Few tiles fill the card only if they are small. Ping-pong hides the epilogue, until a long product makes its share so
// small that the tile which moves the fewest bytes wins. A gate halves that share, and a residual's loads need hiding.
Tile tile_for(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  if (int forced = tune("TUNE_TILE", 0)) return forced == 1 ? kSmall : forced == 2 ? kPingPong : kShared;
  if (problem.epilogue.rows <= kSmall.rows || cluster_tiles(group, kPingPong) < card.processors) return kSmall;
  const bool is_long = problem.depth >= (is_gated(problem) ? 1024 : 2048);
  return is_long && problem.epilogue.residual.dtype == Dtype::kNone ? kShared : kPingPong;
}

template <class Test>
bool all_parts(const LinearGroup& group, Test test) {
  return std::all_of(group.parts, group.parts + group.count, test);
}

constexpr int kWidestRun = kWidestAccess / 2;  // elements

bool reads_whole_runs(const LinearProblem& problem) {
  return is_aligned(problem.x, kWidestRun) && is_aligned(problem.weight, kWidestRun) &&
         is_aligned(problem.up_weight, kWidestRun);
}

// Every block repeats a norm that it takes in, which beats a launch of its own only for a few rows and blocks.
bool suits_few_rows(const LinearGroup& group, const Card& card) {
  const int kMaxNormalisedRows = tune("TUNE_NORMROWS", 4);
  const LinearProblem& problem = group.parts[0];
  const bool normalises = group.gain.dtype != Dtype::kNone;
  if (normalises && (group.gain.dtype != problem.x.dtype || !is_aligned(group.gain, kWidestRun))) return false;
  if (normalises && group.tiles(FewRowsParams::kBlockColumns) > 8 * card.processors) return false;
  return problem.epilogue.rows <= (normalises ? kMaxNormalisedRows : FewRowsParams::kMaxRows) &&
         (card.arch >= 80 || problem.x.dtype == Dtype::kFloat16) && !problem.weight_transposed &&
         problem.depth % kWidestRun == 0 && all_parts(group, reads_whole_runs);
}

bool suits_hopper(const LinearGroup& group, const Card& card) {
  constexpr Index kMaxRows = 1 << 30;
  const LinearProblem& problem = group.parts[0];
  const EpilogueProblem& first = problem.epilogue;
  const bool gains = group.count > 1 || first.activation != Activation::kNone || is_gated(problem) ||
                     first.residual.dtype != Dtype::kNone;
  if (!gains || !card.has_wgmma() || group.gain.dtype != Dtype::kNone || first.rows > kMaxRows) return false;
  // With few tiles and a long product, the library does better by splitting the depth.
  if (problem.depth > 1024 && 2 * cluster_tiles(group, kSmall) <= card.processors && !tune("TUNE_TILE", 0))
    return false;
  return all_parts(group, [](const LinearProblem& part) {
    const EpilogueProblem& after = part.epilogue;
    return reads_whole_runs(part) && is_aligned(after.y, kWidestRun) && after.columns % kWidestRun == 0 &&
           is_aligned(after.bias, 2) && is_aligned(after.residual, 2);
  });
}

// With about one block a processor, each needs more warps to keep enough loads in flight.
Variant few_rows_variant(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  const bool is_narrow = group.tiles(FewRowsParams::kBlockColumns) <= tune("TUNE_NARROW", 2) * card.processors;
  return {kFewRows,
          is_narrow ? 256 : 128,
          0,
          {{"kType", problem.x.dtype},
           {"kRows", problem.epilogue.rows <= 8 ? 8 : 16},
           {"kActivation", problem.epilogue.activation},
           {"kGated", is_gated(problem)},
           {"kNormalises", group.gain.dtype != Dtype::kNone}}};
}

void launch_few_rows(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives) {
  const int kL2Share = tune("TUNE_L2", 16) << 20;  // bytes of weights that may wait there
  const LinearProblem& problem = group.parts[0];
  const Variant variant = few_rows_variant(group, stream.card());
  const int blocks = group.tiles(FewRowsParams::kBlockColumns);
  const int resident = std::min(blocks, stream.card().processors * (FewRowsParams::kResidentThreads / variant.threads));
  const int weight_rows = resident * FewRowsParams::kBlockColumns * (is_gated(problem) ? 2 : 1);
  const int runs = std::min(problem.depth / kWidestRun, kL2Share / weight_rows / kWidestAccess);
  const FewRowsParams params = {group, runs ? resident : 0, runs * kWidestAccess};
  stream.launch(variant, blocks, &params, relatives);
}

Variant hopper_variant(const LinearGroup& group, const Card& card) {
  const Tile tile = tile_for(group, card);
  const LinearProblem& problem = group.parts[0];
  const EpilogueProblem& after = problem.epilogue;
  const bool unbiased =
      all_parts(group, [](const LinearProblem& part) { return part.epilogue.bias.dtype == Dtype::kNone; });
  return {kHopper,
          3 * kWarpgroupSize,
          kHopperSharedBytes,
          {{"kType", problem.x.dtype},
           {"kTileM", tile.rows},
           {"kTileN", tile.columns},
           {"kPingPong", tile.ping_pong},
           {"kCluster", tile.cluster},
           {"kTransposed", problem.weight_transposed},
           {"kSiblings", group.count > 1},
           {"kBias", !unbiased},
           {"kActivation", after.activation},
           {"kGated", is_gated(problem)},
           {"kResidual", after.residual.dtype != Dtype::kNone}}};
}

void launch_hopper(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives) {
  using Params = HopperLinearParams;
  const LinearProblem& problem = group.parts[0];
  const Tile tile = tile_for(group, stream.card());
  const auto map = [&stream](const Rows& matrix, Index rows, Index columns, int box_rows) {
    return stream.tensor_map(matrix.data, columns, {{rows, matrix.stride}}, box_rows);
  };
  const auto weight_map = [&](const Rows& weight, int columns) {
    return problem.weight_transposed ? map(weight, problem.depth, columns, Params::kWeightBoxRows)
                                     : map(weight, columns, problem.depth, Params::kWeightBoxRows);
  };
  Params params = {map(problem.x, problem.epilogue.rows, problem.depth, tile.rows), {}, {}, {}, group};
  if (is_gated(problem)) params.up_weight = weight_map(problem.up_weight, problem.epilogue.columns);
  for (int part = 0; part < group.count; ++part) {
    const EpilogueProblem& after = group.parts[part].epilogue;
    params.weights[part] = weight_map(group.parts[part].weight, after.columns);
    params.results[part] = map(after.y, after.rows, after.columns, Params::kOutputBoxRows);
  }
  const Index clusters = std::min<Index>(cluster_tiles(group, tile), stream.card().processors / tile.cluster);
  stream.launch(hopper_variant(group, stream.card()), clusters * tile.cluster, &params, relatives);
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

// What serves these weights at any number of rows, on our GEMMs or after the library's.
std::vector<Variant> relatives_of(LinearGroup group, const Card& card) {
  std::vector<Variant> variants;
  for (const Index rows : {1, 8, 16, 17, 1 << 20}) {
    for (LinearProblem& part : group.parts) part.epilogue.rows = rows;
    if (!takes_linear(group, card)) group.gain = {};
    EpilogueProblem after = group.parts[0].epilogue;
    after.bias = {};
    if (is_gated(group.parts[0])) after.up = after.y;
    if (takes_linear(group, card)) {
      variants.push_back(linear_variant(group, card));
    } else if (after.has_work()) {
      variants.push_back(epilogue_variant(after));
    }
  }
  return variants;
}

}  // namespace

bool takes_linear(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  return problem.x.dtype != Dtype::kFloat32 && problem.depth > 0 &&
         (suits_few_rows(group, card) || suits_hopper(group, card));
}

Variant linear_variant(const LinearGroup& group, const Card& card) {
  return suits_few_rows(group, card) ? few_rows_variant(group, card) : hopper_variant(group, card);
}

bool try_linear(const LinearGroup& group, const Stream& stream) {
  const auto relatives = [&] { return relatives_of(group, stream.card()); };
  if (!takes_linear(group, stream.card())) {
    if (group.parts[0].x.dtype != Dtype::kFloat32) stream.load(relatives());
    return false;
  }
  (suits_few_rows(group, stream.card()) ? launch_few_rows : launch_hopper)(group, stream, relatives);
  return true;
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
