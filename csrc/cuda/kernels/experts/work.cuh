// One tile of a grouped product's result.
#pragma once

#include "experts/gate.cuh"
#include "launch_params.h"

namespace fusedops {

using Scalar = Element<Config::kType>;

FUSEDOPS_INLINE Scalar* row_of(const Rows& rows, Index row) {
  return static_cast<Scalar*>(rows.data) + row * rows.stride;
}

// An operand's row for each place in the sorted list.
FUSEDOPS_INLINE const int* row_list(const GroupedParams& params, const PairRows& operand) {
  return operand.by_token ? params.sorted.tokens : params.sorted.pairs;
}

struct Work {
  int expert;
  int first, pairs;  // its stretch of the sorted list: the tile's rows, or a gradient's depth
  int row;           // within its group, or of a gradient
  int tile;          // along the columns
  bool has_tile_below;

  // Apart from `Work` itself, so that this load can start a tile ahead.
  FUSEDOPS_INLINE static Group group_of(const GroupedParams& params, u32 index) {
    const u32 at = index / (params.down * params.across);
    return at < params.sorted.group_count ? params.sorted.groups[at] : Group{-1};
  }

  // A group's tiles go down each column first, so that those in flight share their weights in L2.
  FUSEDOPS_INLINE Work(const GroupedParams& params, const Group& group, u32 index) : expert(group.expert) {
    const u32 within = index - group.first_tile * params.down * params.across;
    const u32 height = Config::kGradient ? params.down : ceil_div(group.pairs, Config::kTileM);
    row = within % height * Config::kTileM;
    tile = within / height;
    has_tile_below = within % height + 1 < height;
    first = Config::kGradient ? group.first : group.first + row;
    pairs = Config::kGradient ? group.pairs : min(group.pairs - row, Config::kTileM);
  }

  FUSEDOPS_INLINE int depth(const GroupedProduct& problem) const {
    return Config::kGradient ? pairs : problem.left.width;
  }
  FUSEDOPS_INLINE int rows(const GroupedProduct& problem) const {
    return Config::kGradient ? min(problem.left.width - row, Config::kTileM) : pairs;
  }

  // For a row of the tile that exists.
  FUSEDOPS_INLINE int result_row(const GroupedParams& params, int within) const {
    return Config::kGradient ? expert * params.problem.left.width + row + within : params.sorted.pairs[first + within];
  }

  // The product's column at a column of the tile, and how many follow from there in its half.
  struct Column {
    int index, available;
  };

  FUSEDOPS_INLINE Column column(const GroupedProduct& problem, int within) const {
    constexpr int kPart = kInHalves ? Config::kTileN / 2 : Config::kTileN;
    const int columns = kInHalves ? problem.columns / 2 : problem.columns, own = tile * kPart + within % kPart;
    return {within / kPart * columns + own, columns - own};
  }

  static constexpr int kResultColumns = Config::kHasUp ? Config::kTileN / 2 : Config::kTileN;

  FUSEDOPS_INLINE Column result_column(const GroupedProduct& problem, int within) const {
    const int own = tile * kResultColumns + within;
    return {own, (Config::kHasUp ? problem.columns / 2 : problem.columns) - own};
  }
};

}  // namespace fusedops
