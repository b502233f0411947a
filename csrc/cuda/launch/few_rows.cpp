#include "cuda/launch/few_rows.h"

#include <algorithm>

#include "cuda/launch/alignment.h"
#include "cuda/launch/linear_maps.h"

namespace fusedops::cuda {
namespace {

using HopperParams = HopperFewRowsParams;

constexpr Kernel kAnyCard = {"linear/few_rows.cuh", "fusedops_linear_few_rows"};
constexpr Kernel kHopper = {"linear/few_rows_hopper.cuh", "fusedops_linear_few_rows_hopper"};

// Every block repeats a norm that it takes in, which beats a launch of its own only for a few rows.
constexpr int kMaxNormalisedRows = 4, kNormalisedBytes = 32 << 10;

bool normalises(const LinearGroup& group) { return group.gain.dtype != Dtype::kNone; }

// Of a box of weights.
int step_depth(const LinearProblem& problem) { return kBoxRowBytes / size_of(problem.weight.dtype); }

bool can_normalise(const LinearGroup& group, int depth, int bytes) {
  const LinearProblem& problem = group.parts[0];
  const Index rows = problem.epilogue.rows;
  return group.gain.dtype == problem.x.dtype && is_aligned(group.gain, kWidestRun) && rows <= kMaxNormalisedRows &&
         rows * depth * size_of(problem.x.dtype) <= bytes;
}

Dtype term_type(const LinearGroup& group) { return group.term_count > 0 ? group.terms[0].weight.dtype : Dtype::kNone; }

bool suits_terms(const LinearGroup& group) {
  return std::all_of(group.terms, group.terms + group.term_count, [&](const Term& term) {
    return term.x.dtype == Dtype::kFloat32 && term.weight.dtype == term_type(group);
  });
}

struct HopperTile {
  int rows, columns;  // the columns of a gated tile are half gate and half up
  int count, splits;
};

// A tile holds a whole head, or a gate beside its `up`. The depth is split until the card is full.
//
// Blocks that start early go wherever there is room, so some SMs get two and others none. A long product then waits for
// the first kind. It is split once more, which gives every SM two, though that leaves the next launch no room.
HopperTile hopper_tile(const LinearGroup& group, const Card& card) {
  constexpr int kMinSteps = 2, kLongBoxes = 64;
  const LinearProblem& problem = group.parts[0];
  const int rows = normalises(group) ? 8 : problem.epilogue.rows <= 16 ? 16 : HopperParams::kMaxRows;
  const bool is_wide = problem.is_gated() || group.rotation.head_dim > kBoxColumns;
  HopperTile tile = {rows, kBoxColumns * (is_wide ? 2 : 1), 0, 1};
  tile.count = group.tiles(problem.is_gated() ? kBoxColumns : tile.columns);
  while (tile.splits < HopperParams::kMaxSplits && 2 * tile.splits * Index(tile.count) <= card.sms &&
         2 * tile.splits * kMinSteps * step_depth(problem) <= problem.depth) {
    tile.splits *= 2;
  }
  const Index boxes = Index(ceil_div(problem.depth, step_depth(problem) * tile.splits)) * tile.columns / kBoxColumns;
  if (boxes >= kLongBoxes && tile.splits < HopperParams::kMaxSplits && tile.splits * Index(tile.count) <= card.sms)
    tile.splits *= 2;
  return tile;
}

bool suits_hopper(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  if (!card.has_wgmma() || problem.epilogue.rows > HopperParams::kMaxRows || group.rotation.interleaved) return false;
  if (!normalises(group)) return true;
  const int steps = ceil_div(problem.depth, step_depth(problem) * hopper_tile(group, card).splits);
  return can_normalise(group, steps * step_depth(problem), HopperParams::kNormalisedBytes);
}

bool suits_any_card(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  return problem.epilogue.rows <= FewRowsParams::kMaxRows && group.rotation.head_dim == 0 &&
         (!normalises(group) || can_normalise(group, problem.depth, kNormalisedBytes)) &&
         (card.arch >= 80 || problem.x.dtype == Dtype::kFloat16) && !problem.weight_transposed;
}

Variant hopper_variant(const LinearGroup& group, HopperTile tile) {
  const LinearProblem& problem = group.parts[0];
  return {kHopper,
          kWarpgroupSize + kWarpSize,
          HopperParams::kSharedBytes,
          {{"kType", problem.x.dtype},
           {"kStored", problem.weight.dtype},
           {"kRows", tile.rows},
           {"kTileN", tile.columns},
           {"kTransposed", problem.weight_transposed},
           {"kActivation", problem.epilogue.activation},
           {"kGated", problem.is_gated()},
           {"kTermType", term_type(group)},
           {"kNormalises", normalises(group)},
           {"kRotaryDim", group.rotation.head_dim}}};
}

Variant any_card_variant(const LinearGroup& group) {
  const LinearProblem& problem = group.parts[0];
  return {kAnyCard,
          8 * kWarpSize,
          normalises(group) ? kNormalisedBytes : 0,
          {{"kType", problem.x.dtype},
           {"kStored", problem.weight.dtype},
           {"kRows", problem.epilogue.rows <= 8 ? 8 : 16},
           {"kActivation", problem.epilogue.activation},
           {"kGated", problem.is_gated()},
           {"kTermType", term_type(group)},
           {"kNormalises", normalises(group)}}};
}

void launch_hopper(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives) {
  const LinearProblem& first = group.parts[0];
  const HopperTile tile = hopper_tile(group, stream.card());
  HopperParams params = {{}, {}, group, tile.splits};
  if (!normalises(group)) params.x = map_matrix(stream, first.x, first.epilogue.rows, first.depth, first.epilogue.rows);
  for (int i = 0; i < group.count; ++i)
    params.weights[i] = map_weight(stream, group.parts[i], group.parts[i].weight, kBoxColumns);
  if (first.is_gated()) params.weights[1] = map_weight(stream, first, first.up_weight, kBoxColumns);
  stream.launch(hopper_variant(group, tile), {Index(tile.count) * tile.splits, tile.splits}, params, relatives);
}

}  // namespace

bool suits_few_rows(const LinearGroup& group, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  return !is_byte(problem.x.dtype) && !problem.epilogue.keeps() && !group.backward.is_on() && suits_terms(group) &&
         problem.depth % kWidestRun == 0 && (suits_hopper(group, card) || suits_any_card(group, card));
}

Variant few_rows_variant(const LinearGroup& group, const Card& card) {
  return suits_hopper(group, card) ? hopper_variant(group, hopper_tile(group, card)) : any_card_variant(group);
}

void launch_few_rows(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives) {
  if (suits_hopper(group, stream.card())) return launch_hopper(group, stream, relatives);
  const FewRowsParams params = {group, group.tiles(FewRowsParams::kTileColumns)};
  stream.launch(any_card_variant(group), std::min(params.tiles, 2 * stream.card().sms), params, relatives);
}

}  // namespace fusedops::cuda
