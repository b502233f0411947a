#include "cuda/launch/linear_tiles.h"

#include <optional>

#include "cuda/kernels/launch_params.h"

namespace fusedops::cuda {
namespace {

// For one wave, the smallest tile that makes no second one is the fastest. A cluster would round the rows up further.
constexpr LinearTile kSplit = {64, 64, true, 1, 2}, kTiny = {64, 64, true, 1}, kSmall = {64, 128, true, 1};
constexpr LinearTile kMedium = {128, 128, false, 1}, kLarge = {128, 192, false, 1};
constexpr int kMinSplitDepth = 1536;  // with less, adding up the halves takes longer than it saves

// With an H100's microseconds for one step of 64 in depth, and for an epilogue. L2's bandwidth sets the first, so a
// larger tile is faster by the element. Ping-pong hides every epilogue but the last, where a shared tile hides none.
struct Choice {
  LinearTile tile;
  float step, epilogue;
};

constexpr Choice kSquare = {{128, 128, true, 2}, 0.415f, 1.5f};
constexpr Choice kWide = {{128, 192, true, 2}, 0.53f, 2.2f};
constexpr Choice kTall = {{192, 128, true, 2}, 0.55f, 2.2f};  // for a gate, whose halves must be whole boxes
constexpr Choice kShared = {{128, 256, false, 2}, 0.66f, 1.8f};
constexpr Choice kPromoting = {{128, 128, false, 2}, 0.415f, 1.f};

bool rotates(const LinearGroup& group) { return group.rotation.head_dim > 0; }

template <class Visit>
void each_one_wave_tile(const LinearGroup& group, Visit visit) {
  const LinearProblem& problem = group.parts[0];
  const bool allows_any_width = !problem.is_gated() && !rotates(group), keeps = problem.epilogue.keeps();
  if (allows_any_width && group.term_count == 0 && whole_depth(group) >= kMinSplitDepth) visit(kSplit);
  if (allows_any_width) visit(kTiny);
  visit(kSmall);
  if (!keeps) visit(kMedium);
  if (!keeps && allows_any_width && !promotes(group)) visit(kLarge);
}

int tiles_across(const LinearGroup& group, LinearTile tile) {
  return group.tiles(group.parts[0].is_gated() ? tile.columns / 2 : tile.columns);
}

template <class Visit>
void each_choice(const LinearGroup& group, Visit visit) {
  const LinearProblem& problem = group.parts[0];
  if (promotes(group)) return visit(kPromoting);
  visit(kSquare);
  if (group.backward.is_on()) return visit(kWide);  // only ping-pong hides its long epilogue
  // The larger ping-pong tiles leave no registers for a residual or for rotary's tables.
  const bool has_room = !rotates(group) && problem.epilogue.residual.dtype == Dtype::kNone;
  if (has_room) visit(problem.is_gated() ? kTall : kWide);
  if (problem.depth >= HopperLinearParams::kMinSharedDepth || (!has_room && !problem.epilogue.keeps())) visit(kShared);
}

// The last wave takes as long as a full one, however much of the card it leaves idle.
float microseconds(const LinearGroup& group, const Choice& choice, const Card& card) {
  const LinearProblem& problem = group.parts[0];
  const Index waves = ceil_div<Index>(cluster_tiles(group, choice.tile), card.sms / choice.tile.cluster);
  const float work = problem.is_gated() ? 0.7f : problem.epilogue.activation == Activation::kNone ? 1.f : 1.6f;
  const float scaling = is_byte(problem.x.dtype) ? 0.5f : 0.f;
  return waves * ceil_div<Index>(whole_depth(group), kBoxColumns) * choice.step +
         (choice.tile.ping_pong ? 1 : waves) * (work + scaling) * choice.epilogue;
}

}  // namespace

Index whole_depth(const LinearGroup& group) {
  const LinearProblem& problem = group.parts[0];
  Index depth = Index(problem.depth) * size_of(problem.x.dtype) / 2;
  for (int i = 0; group.count == 1 && i < group.term_count; ++i) depth += group.terms[i].depth;
  return depth;
}

Index cluster_tiles(const LinearGroup& group, LinearTile tile) {
  return ceil_div<Index>(group.parts[0].epilogue.rows, tile.rows * tile.cluster) * tiles_across(group, tile);
}

bool is_one_wave(const LinearGroup& group, const Card& card) { return cluster_tiles(group, kSmall) <= card.sms; }

LinearTile tile_for(const LinearGroup& group, const Card& card) {
  std::optional<LinearTile> smallest;
  each_one_wave_tile(group, [&](LinearTile tile) {
    if (!smallest && cluster_tiles(group, tile) <= card.sms / tile.blocks()) smallest = tile;
  });
  if (smallest) return *smallest;
  if (group.parts[0].epilogue.rows <= kSmall.rows) return kSmall;
  Choice best = promotes(group) ? kPromoting : kSquare;
  each_choice(group, [&](const Choice& choice) {
    if (microseconds(group, choice, card) < microseconds(group, best, card)) best = choice;
  });
  return best.tile;
}

std::vector<LinearTile> possible_tiles(const LinearGroup& group, const Card& card) {
  std::vector<LinearTile> tiles = {kSmall};
  each_one_wave_tile(group, [&](LinearTile tile) {
    if (tiles_across(group, tile) <= card.sms / tile.blocks()) tiles.push_back(tile);
  });
  each_choice(group, [&](const Choice& choice) { tiles.push_back(choice.tile); });
  return tiles;
}

}  // namespace fusedops::cuda
