// The blocks of a cluster, which Hopper runs at the same time.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

FUSEDOPS_INLINE void cluster_sync() {
  if constexpr (kArch >= 90) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A `cluster_sync` in two halves that orders no memory. After it, the other blocks' shared memory may be written.
FUSEDOPS_INLINE void announce_start() {
  if constexpr (kArch >= 90) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

FUSEDOPS_INLINE void wait_for_cluster_to_start() {
  if constexpr (kArch >= 90) asm volatile("barrier.cluster.wait;" ::: "memory");
}

// The same shared memory in another block.
template <class T>
FUSEDOPS_INLINE T* in_block(T* own, int rank) {
  if constexpr (kArch >= 90) asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

}  // namespace fusedops
