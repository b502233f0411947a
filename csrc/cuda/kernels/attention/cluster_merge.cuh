// Decoding: a tile's blocks that form a cluster merge their results without another launch. Each gathers some rows.
#pragma once

#include "attention/partials.cuh"
#include "ptx/cluster.cuh"

namespace fusedops {

class ClusterMerge {
 public:
  FUSEDOPS_INLINE explicit ClusterMerge(const DecodeParams& params) : params_(params) {}

  FUSEDOPS_INLINE bool is_used() const { return kArch == 90 && params_.splits > 1 && params_.partials == nullptr; }

  FUSEDOPS_INLINE void send(const Partial& partial, int row, int channel) const {
    const int owner = row % params_.splits;
    partial.keep(params_.problem, in_block(gathered(), owner), row - owner + rank(), channel);
  }

  FUSEDOPS_INLINE void finish(const RowTile& tile) const {
    const AttentionProblem& problem = params_.problem;
    cluster_sync();
    for (int i = threadIdx.x;; i += Config::kThreads) {
      const int first = i / problem.value_dim * params_.splits, channel = i % problem.value_dim;
      if (first + rank() >= tile.count(problem)) return;
      Partial::merge(problem, gathered(), params_.splits, first, channel, /*apart=*/1)
          .finish(problem, tile, first + rank(), channel);
    }
  }

 private:
  FUSEDOPS_INLINE int rank() const { return blockIdx.x % params_.splits; }

  FUSEDOPS_INLINE static float* gathered() {
    __shared__ float rows[kTileRows * (Config::kValueDim + 2)];
    return rows;
  }

  const DecodeParams& params_;
};

}  // namespace fusedops
