// Split-K within a cluster. Each of its kSplits blocks takes a part of the depth of one tile. The tile's warps are
// dealt out among the blocks: a warp's sums go to the same warp of one block, which adds them in a fixed order and
// finishes.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/wgmma.cuh"
#include "tiles/fragment.cuh"

namespace fusedops {

// It lies in shared memory. Each of the kWarps holds kFragments fragments.
template <int kSplits, int kWarps, int kFragments, int kColumns>
class DepthSplit {
 public:
  static constexpr int kLaneVectors = kFragments * kColumns / 8;
  static constexpr int kVectors = ceil_div(kWarps, kSplits) * (kSplits - 1) * kLaneVectors * kWarpSize;
  static constexpr int kBytes = kVectors * sizeof(float4);

  struct Steps {
    int first, count;
  };

  // There are at least kSplits in all.
  FUSEDOPS_INLINE static Steps own_steps(int all) {
    const int first = all * rank() / kSplits;
    return {first, all * (rank() + 1) / kSplits - first};
  }

  FUSEDOPS_INLINE static bool finishes(int warp) { return warp % kSplits == rank(); }

  // All of the cluster's other threads must call `cluster_sync` once.
  FUSEDOPS_INLINE void add_up(Fragment<kColumns> (&sums)[kFragments], int warp) {
    constexpr int kFragmentVectors = kColumns / 8;
    const int owner = warp % kSplits;
#pragma unroll
    for (auto& fragment : sums) pin(fragment);
    if (!finishes(warp)) {
      float4* destination = in_block(inbox(warp, rank() - (rank() > owner)), owner);
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        const float* four = sums[i / kFragmentVectors] + i % kFragmentVectors * 4;
        destination[i * kWarpSize] = {four[0], four[1], four[2], four[3]};
      }
    }
    cluster_sync();
    if (!finishes(warp)) return;
#pragma unroll 1
    for (int sender = 0; sender < kSplits - 1; ++sender) {
#pragma unroll
      for (int i = 0; i < kLaneVectors; ++i) {
        float* four = sums[i / kFragmentVectors] + i % kFragmentVectors * 4;
        const float4 sent = inbox(warp, sender)[i * kWarpSize];
        four[0] += sent.x, four[1] += sent.y, four[2] += sent.z, four[3] += sent.w;
      }
    }
  }

 private:
  FUSEDOPS_INLINE static int rank() { return blockIdx.x % kSplits; }

  FUSEDOPS_INLINE float4* inbox(int warp, int sender) {
    return vectors_ + (warp / kSplits * (kSplits - 1) + sender) * kLaneVectors * kWarpSize + lane_index();
  }

  float4 vectors_[greater(kVectors, 1)];
};

}  // namespace fusedops
