#include "cuda/launch/linear_tiles.h"

#include "cuda/kernels/launch_params.h"

namespace fusedops::cuda {
namespace {

// Few tiles fill the card only if they are small.
constexpr LinearTile kTiny = {64, 64, true, 1}, kSmall = {64, 128, true, 1};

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

bool rotates(const LinearGroup& group) { return group.rotation.head_dim > 0; }
bool allows_tiny(const LinearGroup& group) { return !group.parts[0].is_gated() && !rotates(group); }

template <class Visit>
void each_choice(const LinearGroup& group, Visit visit) {
  const LinearProblem& problem = group.parts[0];
  visit(kSquare);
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
  return waves * ceil_div(problem.depth, kBoxColumns) * choice.step +
         (choice.tile.ping_pong ? 1 : waves) * work * choice.epilogue;
}

}  // namespace

Index cluster_tiles(const LinearGroup& group, LinearTile tile) {
  const LinearProblem& problem = group.parts[0];
  return ceil_div<Index>(problem.epilogue.rows, tile.rows * tile.cluster) *
         group.tiles(problem.is_gated() ? tile.columns / 2 : tile.columns);
}

bool is_one_wave(const LinearGroup& group, const Card& card) { return cluster_tiles(group, kSmall) <= card.sms; }

LinearTile tile_for(const LinearGroup& group, const Card& card) {
  if (allows_tiny(group) && cluster_tiles(group, kTiny) <= card.sms) return kTiny;
  if (group.parts[0].epilogue.rows <= kSmall.rows || is_one_wave(group, card)) return kSmall;
  Choice best = kSquare;
  each_choice(group, [&](const Choice& choice) {
    if (microseconds(group, choice, card) < microseconds(group, best, card)) best = choice;
  });
  return best.tile;
}

std::vector<LinearTile> possible_tiles(const LinearGroup& group) {
  std::vector<LinearTile> tiles = {kSmall};
  if (allows_tiny(group)) tiles.push_back(kTiny);
  each_choice(group, [&](const Choice& choice) { tiles.push_back(choice.tile); });
  return tiles;
}

}  // namespace fusedops::cuda
