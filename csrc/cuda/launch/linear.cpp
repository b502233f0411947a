#include <algorithm>
#include <set>
#include <tuple>

#include "cuda/launch/alignment.h"
#include "cuda/launch/few_rows.h"
#include "cuda/launch/launch.h"
#include "cuda/launch/linear_float32.h"
#include "cuda/launch/linear_maps.h"
#include "cuda/launch/linear_tiles.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kHopper = {"linear/hopper.cuh", "fusedops_linear_hopper"};
constexpr Kernel kEpilogue = {"linear/epilogue.cuh", "fusedops_linear_epilogue"};
constexpr Kernel kWiden = {"linear/widen.cuh", "fusedops_linear_widen"};
constexpr int kEpilogueThreads = 256;

template <class Test>
bool all_parts(const LinearGroup& group, Test test) {
  return std::all_of(group.parts, group.parts + group.count, test);
}

bool reads_whole_runs(const LinearProblem& problem) {
  return is_aligned(problem.x, kWidestAccess) && is_aligned(problem.weight, kWidestAccess) &&
         is_aligned(problem.up_weight, kWidestAccess);
}

// One kernel reads all the weights, and those in 8 bits only along their inputs.
bool has_readable_weights(const LinearGroup& group) {
  const LinearProblem& first = group.parts[0];
  return all_parts(group, [&](const LinearProblem& part) {
    return part.weight.dtype == first.weight.dtype && part.weight_transposed == first.weight_transposed &&
           (!part.is_gated() || part.up_weight.dtype == part.weight.dtype) &&
           (!is_byte(part.weight.dtype) || (!part.weight_transposed && part.depth % kFloat8Step == 0));
  });
}

// The tiled kernel takes 16 bits on both sides, or FP8 on both.
bool has_tiled_types(const LinearProblem& part) {
  const auto in_pairs = [](const Rows& scales) {
    return scales.dtype == Dtype::kNone ||
           (scales.dtype == Dtype::kFloat32 &&
            (scales.stride == 0 || (scales.stride == 1 && is_aligned(scales.data, scales.dtype, 0, 2))));
  };
  if (part.x.dtype != part.weight.dtype || !is_byte(part.x.dtype)) return part.x.dtype == part.weight.dtype;
  return part.x.dtype == Dtype::kFloat8 && part.x_scale.dtype == Dtype::kFloat32 && in_pairs(part.scale) &&
         in_pairs(part.up_scale);
}

// A tile holds whole heads, and a lane both channels of each pair.
bool can_rotate(const HeadRotation& rotation, Dtype dtype) {
  const Index strides = rotation.sample_stride | rotation.token_stride;
  return std::count(kRotatedHeadDims.begin(), kRotatedHeadDims.end(), rotation.head_dim) > 0 &&
         is_aligned(rotation.cos, dtype, strides, kWidestRun) && is_aligned(rotation.sin, dtype, strides, kWidestRun) &&
         is_aligned(rotation.gains[0], dtype, 0, 2) && is_aligned(rotation.gains[1], dtype, 0, 2);
}

// The library's product is the faster once it is long: a little with many tiles, and by splitting the depth with few.
// Ours then needs an epilogue or a sibling to gain by, or to be so small that the library's time on the host counts.
bool beats_the_library(const LinearGroup& group, const Card& card) {
  constexpr int kLongDepth = 4096;
  constexpr Index kLargeProduct = Index(1) << 36;  // multiplications
  const LinearProblem& problem = group.parts[0];
  const EpilogueProblem& first = problem.epilogue;
  if (problem.depth <= kShortDepth || group.rotation.head_dim > 0 || is_byte(problem.x.dtype)) return true;
  if (group.count > 1) return first.rows * problem.depth < kLargeProduct / group.tiles(1);
  if (is_one_wave(group, card) && problem.depth <= kLongDepth) return true;
  const bool gains =
      first.activation != Activation::kNone || problem.is_gated() || first.residual.dtype != Dtype::kNone;
  if (!gains || !is_one_wave(group, card)) return gains;
  const LinearTile tile = tile_for(group, card);
  return 2 * cluster_tiles(group, tile) * tile.blocks() > card.sms;
}

bool suits_tiles(const LinearGroup& group, const Card& card) {
  constexpr Index kMaxRows = 1 << 30;
  const LinearProblem& problem = group.parts[0];
  if (!card.has_wgmma() || group.gain.dtype != Dtype::kNone) return false;
  if (problem.epilogue.rows > kMaxRows || !beats_the_library(group, card)) return false;
  return all_parts(group, [](const LinearProblem& part) {
    const EpilogueProblem& after = part.epilogue;
    return has_tiled_types(part) && is_aligned(after.y, kWidestRun) && after.columns % kWidestRun == 0 &&
           is_aligned(after.bias, 2) && is_aligned(after.residual, kWidestRun);
  });
}

enum class Product { kLibrary, kFewRows, kTiled, kFloat32 };

// Past 16 rows the tiled kernel is the faster, where it takes the group at all. It cannot write caches, and is still
// the faster with a rotary after it.
Product product_for(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  const Dtype dtype = problem.epilogue.y.dtype;
  if (!has_readable_weights(group)) return Product::kLibrary;
  if (dtype == Dtype::kFloat32) return suits_float32(group, card) ? Product::kFloat32 : Product::kLibrary;
  if (problem.depth == 0 || !all_parts(group, reads_whole_runs) ||
      (group.rotation.head_dim > 0 && !can_rotate(group.rotation, dtype))) {
    return Product::kLibrary;
  }
  const bool has_few_rows = suits_few_rows(group, card);
  if (has_few_rows && problem.epilogue.rows <= FewRowsParams::kMaxRows) return Product::kFewRows;
  if (suits_tiles(group, card)) return group.caches.slots == nullptr ? Product::kTiled : Product::kLibrary;
  return has_few_rows ? Product::kFewRows : Product::kLibrary;
}

Variant hopper_variant(const LinearGroup& group, LinearTile tile) {
  const LinearProblem& problem = group.parts[0];
  const EpilogueProblem& after = problem.epilogue;
  const bool unbiased =
      all_parts(group, [](const LinearProblem& part) { return part.epilogue.bias.dtype == Dtype::kNone; });
  return {kHopper,
          3 * kWarpgroupSize,
          kHopperSharedBytes,
          {{"kType", after.y.dtype},
           {"kFloat8", is_byte(problem.x.dtype)},
           {"kPromotes", promotes(group)},
           {"kTileM", tile.rows},
           {"kTileN", tile.columns},
           {"kPingPong", tile.ping_pong},
           {"kCluster", tile.cluster},
           {"kSplits", tile.splits},
           {"kTransposed", problem.weight_transposed},
           {"kSiblings", group.count > 1},
           {"kBias", !unbiased},
           {"kKeeps", after.keeps()},
           {"kActivation", after.activation},
           {"kGated", problem.is_gated()},
           {"kResidual", after.residual.dtype != Dtype::kNone},
           {"kRotaryDim", group.rotation.head_dim},
           {"kHeadNorm", group.rotation.gains[0] != nullptr}}};
}

void launch_hopper(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives) {
  using Params = HopperLinearParams;
  const LinearProblem& problem = group.parts[0];
  const LinearTile tile = tile_for(group, stream.card());
  const int slice_rows = Params::weight_slice_rows(tile.columns, tile.cluster);
  const auto map_result = [&](const Rows& result, const EpilogueProblem& after) {
    return map_matrix(stream, result, after.rows, after.columns, Params::kOutputBoxRows);
  };
  const Index rows = problem.epilogue.rows;
  const auto map_x = [&](Index box) { return map_matrix(stream, problem.x, rows, problem.depth, box); };
  Params params = {map_x(tile.rows), map_x((rows - 1) % tile.rows + 1), {}, {}, {}, group};
  if (problem.is_gated()) params.up_weight = map_weight(stream, problem, problem.up_weight, slice_rows);
  for (int i = 0; i < group.count; ++i) {
    const LinearProblem& part = group.parts[i];
    params.weights[i] = map_weight(stream, part, part.weight, slice_rows);
    params.results[i] = map_result(part.epilogue.y, part.epilogue);
  }
  if (const EpilogueProblem& after = problem.epilogue; after.keeps()) {
    params.results[Params::kBefore] = map_result(after.before, after);
    if (problem.is_gated()) params.results[Params::kUp] = map_result(after.up, after);
  }
  const Index clusters = std::min<Index>(cluster_tiles(group, tile), stream.card().sms / tile.blocks());
  stream.launch(hopper_variant(group, tile), clusters * tile.blocks(), params, relatives);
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

// Whether this thread has not yet met such a layer, whatever its rows. Listing the relatives costs more than a launch.
bool is_new_layer(const LinearGroup& group, const Card& card) {
  thread_local std::set<std::tuple<const Card*, Dtype, Dtype, Dtype, Dtype, Activation, int, int, int, bool, bool>>
      seen;
  const LinearProblem& first = group.parts[0];
  const EpilogueProblem& after = first.epilogue;
  return seen
      .insert({&card, first.weight.dtype, first.up_weight.dtype, after.bias.dtype, after.residual.dtype,
               after.activation, first.depth, group.tiles(1), group.rotation.head_dim, first.weight_transposed,
               after.keeps()})
      .second;
}

// What serves these weights at any number of rows, on our GEMMs or after the library's.
std::vector<Variant> relatives_of(LinearGroup group, const Card& card) {
  std::vector<Variant> variants;
  for (Index rows = 1; rows <= 1 << 20; rows += rows / 4 + 1) {
    for (LinearProblem& part : group.parts) part.epilogue.rows = rows;
    if (!takes_linear(group, card)) group.gain = {};
    if (!takes_linear(group, card) && group.caches.slots != nullptr) group.caches = {}, group.rotation = {};
    EpilogueProblem after = group.parts[0].epilogue;
    after.bias = {};
    if (group.parts[0].is_gated()) after.up = after.y;
    const Product product = product_for(group, card);
    if (product == Product::kLibrary) {
      if (after.has_work()) variants.push_back(epilogue_variant(after));
    } else if (product != Product::kTiled || is_one_wave(group, card)) {
      variants.push_back(linear_variant(group, card));
    } else {  // a tile that wins only between two of these numbers of rows must be built too
      for (const LinearTile tile : possible_tiles(group, card)) variants.push_back(hopper_variant(group, tile));
    }
  }
  return variants;
}

}  // namespace

bool takes_linear(const LinearGroup& group, const Card& card) { return product_for(group, card) != Product::kLibrary; }

Variant linear_variant(const LinearGroup& group, const Card& card) {
  const Product product = product_for(group, card);
  if (product == Product::kFloat32) return float32_variant(group, card);
  return product == Product::kFewRows ? few_rows_variant(group, card) : hopper_variant(group, tile_for(group, card));
}

bool try_linear(const LinearGroup& group, const Stream& stream) {
  const auto relatives = [&] { return relatives_of(group, stream.card()); };
  const Product product = product_for(group, stream.card());
  if (product == Product::kLibrary) {
    if (is_new_layer(group, stream.card())) stream.load(relatives());
    return false;
  }
  const auto launch = product == Product::kFloat32   ? launch_float32
                      : product == Product::kFewRows ? launch_few_rows
                                                     : launch_hopper;
  launch(group, stream, relatives);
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
  stream.launch(epilogue_variant(problem), ceil_div<Index>(vectors, kEpilogueThreads), problem);
}

Variant widen_variant(const WideningProblem& problem) {
  const int vector = widest_vector(kWidestRun, problem.width, {problem.source, problem.y});
  return {kWiden,
          kEpilogueThreads,
          0,
          {{"kType", problem.y.dtype}, {"kStored", problem.source.dtype}, {"kVector", vector}}};
}

void widen(const WideningProblem& problem, const Stream& stream) {
  const Index vectors =
      problem.rows * (problem.width / widest_vector(kWidestRun, problem.width, {problem.source, problem.y}));
  stream.launch(widen_variant(problem), ceil_div<Index>(vectors, kEpilogueThreads), problem);
}

}  // namespace fusedops::cuda
