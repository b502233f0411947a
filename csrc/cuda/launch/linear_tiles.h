// The tiles of Hopper's linear kernel, and the choice among them.
#pragma once

#include <algorithm>
#include <vector>

#include "common/linear.h"
#include "cuda/runtime/card.h"

namespace fusedops::cuda {

struct LinearTile {
  int rows, columns;  // the columns of a gated tile are half gate and half up
  bool ping_pong;
  int cluster;     // blocks on adjacent rows, which share their weights
  int splits = 1;  // or blocks on one tile, which share out its depth. Each cluster then makes only one tile.

  int blocks() const { return cluster * splits; }
};

template <class Test>
bool all_parts(const LinearGroup& group, Test test) {
  return std::all_of(group.parts, group.parts + group.count, test);
}

// That a tile sums over, with its terms. In 16-bit elements.
Index whole_depth(const LinearGroup& group);

// Whether FP8 sums leave the tensor cores after each step, to be added in fp32. That takes twice the registers.
inline bool promotes(const LinearGroup& group) { return is_byte(group.parts[0].x.dtype) && !group.allows_fast_sums; }

// The pieces of work, each for one cluster.
Index cluster_tiles(const LinearGroup& group, LinearTile tile);

// Whether the product is so small that no SM gets a second tile, however small.
bool is_one_wave(const LinearGroup& group, const Card& card);

LinearTile tile_for(const LinearGroup& group, const Card& card);

// All that `tile_for` may choose for these weights, at any number of rows.
std::vector<LinearTile> possible_tiles(const LinearGroup& group, const Card& card);

}  // namespace fusedops::cuda
