// The order in which a persistent product's blocks take its tiles.
#pragma once

#include "common/linear.h"
#include "ptx/convert.cuh"

namespace fusedops {

// Tiles are visited in bands of rows, down each column of a band first, so that the tiles in flight share L2. The
// kCluster blocks of a cluster take adjacent rows, or its kSplits blocks all take the same tile.
template <int kColumns, int kCluster = 1, int kSplits = 1>
class BandOrder {
 public:
  struct Origin {
    int row, part, column;
  };

  FUSEDOPS_INLINE explicit BandOrder(const LinearGroup& group)
      : group_(group),
        down_(ceil_div(int(group_.parts[0].epilogue.rows), kClusterRows)),
        across_(group_.tiles(kColumns)) {}

  FUSEDOPS_INLINE u32 count() const { return down_ * across_; }
  FUSEDOPS_INLINE static u32 first() { return blockIdx.x / (kCluster * kSplits); }
  FUSEDOPS_INLINE static u32 step() { return gridDim.x / (kCluster * kSplits); }
  FUSEDOPS_INLINE static int rank() { return blockIdx.x % kCluster; }

  FUSEDOPS_INLINE Origin origin(u32 index) const {
    const u32 band_start = index / (kBand * across_) * kBand, within = index % (kBand * across_);
    const u32 height = min(kBand, down_ - band_start);
    const int row = int(band_start + within % height) * kClusterRows + rank() * Config::kTileM, tile = within / height;
    if constexpr (!Config::kSiblings) return {row, 0, tile * kColumns};
    const auto [part, column] = group_.tile(tile, kColumns);
    return {row, part, column};
  }

 private:
  static constexpr int kClusterRows = kCluster * Config::kTileM;
  static constexpr int kBandRows = 2048;
  static constexpr u32 kBand = kBandRows / kClusterRows;
  const LinearGroup& group_;
  u32 down_, across_;
};

}  // namespace fusedops
