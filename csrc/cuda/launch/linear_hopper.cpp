#include "cuda/launch/linear_hopper.h"

#include <algorithm>

#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"
#include "cuda/launch/linear_maps.h"

namespace fusedops::cuda {
namespace {

using Params = HopperLinearParams;

constexpr Kernel kHopper = {"linear/hopper.cuh", "fusedops_linear_hopper"};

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

bool has_tiled_terms(const LinearGroup& group) {
  const Dtype dtype = group.parts[0].x.dtype;
  return std::all_of(group.terms, group.terms + group.term_count, [&](const Term& term) {
    return term.x.dtype == dtype && term.weight.dtype == dtype && is_aligned(term.x, kWidestRun) &&
           is_aligned(term.weight, kWidestRun);
  });
}

// The library's product is the faster once it is long: a little with many tiles, and by splitting the depth with few.
// Ours then needs an epilogue, a term or a sibling to gain by, or to be so small that the time on the host counts.
bool beats_the_library(const LinearGroup& group, const Card& card) {
  constexpr int kLongDepth = 4096;
  constexpr Index kLargeProduct = Index(1) << 36;  // multiplications
  const LinearProblem& problem = group.parts[0];
  const EpilogueProblem& first = problem.epilogue;
  const Index depth = whole_depth(group);
  if (depth <= kShortDepth || group.rotation.head_dim > 0 || is_byte(problem.x.dtype)) return true;
  if (group.count > 1 && group.term_count > 0) return true;
  if (group.count > 1) return first.rows * problem.depth < kLargeProduct / group.tiles(1);
  if (is_one_wave(group, card) && depth <= kLongDepth) return true;
  // A second call of the library's costs little beside a long product, but much beside an adapter's.
  const bool has_short_term = std::any_of(group.terms, group.terms + group.term_count, [&](const Term& term) {
    return term.depth < kLongDepth / 2 || depth <= 2 * kLongDepth;
  });
  const bool gains = first.activation != Activation::kNone || problem.is_gated() ||
                     first.residual.dtype != Dtype::kNone || has_short_term || group.backward.is_on();
  if (!gains || !is_one_wave(group, card)) return gains;
  const LinearTile tile = tile_for(group, card);
  return 2 * cluster_tiles(group, tile) * tile.blocks() > card.sms;
}

template <class Maps>
void map_x(Maps& maps, const Stream& stream, const Rows& x, Index rows, int depth, LinearTile tile) {
  maps.x = map_matrix(stream, x, rows, depth, tile.rows);
  maps.last_of_x = map_matrix(stream, x, rows, depth, (rows - 1) % tile.rows + 1);
}

Params params_for(const LinearGroup& group, LinearTile tile, const Stream& stream) {
  const LinearProblem& problem = group.parts[0];
  const int slice_rows = Params::weight_slice_rows(tile.columns, tile.cluster);
  const auto map_result = [&](const Rows& result, const EpilogueProblem& after) {
    return map_matrix(stream, result, after.rows, after.columns, Params::kOutputBoxRows);
  };
  Params params = {{}, {}, {}, {}, {}, group};
  map_x(params, stream, problem.x, problem.epilogue.rows, problem.depth, tile);
  if (problem.is_gated()) params.up_weight = map_weight(stream, problem, problem.up_weight, slice_rows);
  for (int i = 0; i < group.count; ++i) {
    const LinearProblem& part = group.parts[i];
    params.weights[i] = map_weight(stream, part, part.weight, slice_rows);
    params.results[i] = map_result(part.epilogue.y, part.epilogue);
  }
  const EpilogueProblem& after = problem.epilogue;
  if (after.keeps()) params.results[Params::kBefore] = map_result(after.before, after);
  if (after.keeps() && problem.is_gated()) params.results[Params::kUp] = map_result(after.up, after);
  if (group.backward.up.dtype != Dtype::kNone) params.results[Params::kUp] = map_result(group.backward.d_up, after);
  return params;
}

HopperTermParams with_terms(const Params& plain, LinearTile tile, const Stream& stream) {
  const LinearGroup& group = plain.group;
  const bool has_siblings = group.count > 1;
  HopperTermParams params = {plain};
  int deepest = 0, slot = 0;
  for (int i = 0; i < group.term_count; ++i) {
    const Term& term = group.terms[i];
    slot = has_siblings ? term.target : i;
    LinearProblem part = group.parts[has_siblings ? slot : 0];
    part.depth = term.depth;
    map_x(params.maps[slot], stream, term.x, part.epilogue.rows, term.depth, tile);
    params.maps[slot].weight =
        map_weight(stream, part, term.weight, Params::weight_slice_rows(tile.columns, tile.cluster));
    const bool is_up = part.is_gated() && term.target == 1;
    const int end = ceil_div(term.depth, kBoxColumns) * kBoxColumns;
    params.spans[slot] = {end, is_up ? end : 0, is_up ? 0 : end};
    params.steps += end / kBoxColumns;
    deepest = std::max(deepest, end);
  }
  for (int part = 0; has_siblings && part < group.count; ++part) {
    if (params.spans[part].depth == 0)
      params.maps[part] = params.maps[slot], params.spans[part] = {0, deepest, deepest};
    params.spans[part].depth = deepest;
    params.steps = deepest / kBoxColumns;
  }
  return params;
}

}  // namespace

bool suits_tiles(const LinearGroup& group, const Card& card) {
  constexpr Index kMaxRows = 1 << 30;
  const LinearProblem& problem = group.parts[0];
  if (!card.has_wgmma() || group.gain.dtype != Dtype::kNone) return false;
  if (problem.epilogue.rows > kMaxRows || !beats_the_library(group, card) || !has_tiled_terms(group)) return false;
  if (!is_aligned(group.backward.before, kWidestRun) || !is_aligned(group.backward.up, kWidestRun)) return false;
  return all_parts(group, [](const LinearProblem& part) {
    const EpilogueProblem& after = part.epilogue;
    return has_tiled_types(part) && is_aligned(after.y, kWidestRun) && after.columns % kWidestRun == 0 &&
           is_aligned(after.bias, 2) && is_aligned(after.residual, kWidestRun);
  });
}

Variant tiled_variant(const LinearGroup& group, LinearTile tile) {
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
           {"kActivation", group.backward.is_on() ? group.backward.activation : after.activation},
           {"kGated", problem.is_gated()},
           {"kResidual", after.residual.dtype != Dtype::kNone},
           {"kRotaryDim", group.rotation.head_dim},
           {"kInterleaved", group.rotation.interleaved},
           {"kHeadNorm", group.rotation.gains[0] != nullptr},
           {"kTerms", group.term_count > 0},
           {"kBackward", group.backward.is_on()},
           {"kBackwardGated", group.backward.up.dtype != Dtype::kNone}}};
}

void launch_tiled(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives) {
  const LinearTile tile = tile_for(group, stream.card());
  const Index blocks = std::min<Index>(cluster_tiles(group, tile), stream.card().sms / tile.blocks()) * tile.blocks();
  const Params params = params_for(group, tile, stream);
  if (group.term_count == 0) return stream.launch(tiled_variant(group, tile), blocks, params, relatives);
  stream.launch(tiled_variant(group, tile), blocks, with_terms(params, tile, stream), relatives);
}

}  // namespace fusedops::cuda
