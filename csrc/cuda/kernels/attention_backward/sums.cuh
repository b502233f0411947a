// How one slot's dq sums lie in memory: as the fragments of the warpgroups that add to them, 16 bytes a lane.
#pragma once

#include "tiles/fragment.cuh"

namespace fusedops {

// A piece has 64 queries by 64 channels. A slot has 128 queries if the head has 64 channels, or else 64.
using DqPiece = Fragment<kBoxColumns>;
constexpr int kDqPieces = Config::kHeadDim == kBoxColumns ? 2 : Config::kHeadDim / kBoxColumns;
constexpr int kDqWarpFloats = kFragmentRows * kBoxColumns;
constexpr int kDqPieceFloats = kWarpgroupSize / kWarpSize * kDqWarpFloats, kDqSlotFloats = kDqPieces * kDqPieceFloats;

FUSEDOPS_INLINE int dq_first_query(int piece) { return Config::kHeadDim == kBoxColumns ? piece * 64 : 0; }
FUSEDOPS_INLINE int dq_first_channel(int piece) { return Config::kHeadDim == kBoxColumns ? 0 : piece * 64; }

// Where values i to i + 3 of this lane's piece lie within its warp's floats.
FUSEDOPS_INLINE int dq_place(int i) { return i * kWarpSize + 4 * lane_index(); }

}  // namespace fusedops
