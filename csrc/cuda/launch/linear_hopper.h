// Hopper's tiled product, for 16 bits and FP8.
#pragma once

#include "cuda/launch/linear_tiles.h"
#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

// Whether it takes the group, and is the faster for it.
bool suits_tiles(const LinearGroup& group, const Card& card);

Variant tiled_variant(const LinearGroup& group, LinearTile tile);
void launch_tiled(const LinearGroup& group, const Stream& stream, const Stream::Relatives& relatives);

}  // namespace fusedops::cuda
