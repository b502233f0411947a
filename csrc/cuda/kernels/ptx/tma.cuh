// Hopper's tensor memory accelerator. Coordinates run from the fastest axis. Loads give zeros outside the tensor, and
// stores drop what lies outside.
#pragma once

#include "launch_params.h"
#include "ptx/barrier.cuh"

namespace fusedops {

// True in one lane of a converged warp, the same one each time. Under `lane == 0` the compiler cannot know that one
// lane runs, so it wraps each copy in a loop over the lanes.
FUSEDOPS_INLINE bool elect_one() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

FUSEDOPS_INLINE void tma_load(u32 destination, const TensorMap& map, Barrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
          destination),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y)
      : "memory");
}

// For a box that will not be needed again, and so is the first to leave L2.
FUSEDOPS_INLINE void tma_load_streaming(u32 destination, const TensorMap& map, Barrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(destination),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y), "l"(evict_first())
      : "memory");
}

FUSEDOPS_INLINE void tma_load(u32 destination, const TensorMap& map, Barrier& done, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// A map is a kernel's parameter, so this need not wait for the previous kernel.
FUSEDOPS_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Delivers the box, and its byte count, to the same addresses in each of the cluster's kBlocks blocks.
template <int kBlocks>
FUSEDOPS_INLINE void tma_multicast(u32 destination, const TensorMap& map, Barrier& done, int x, int y) {
  constexpr unsigned short kReceivers = (1 << kBlocks) - 1;
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(destination),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y), "h"(kReceivers)
      : "memory");
}

template <int kBlocks>
FUSEDOPS_INLINE void tma_multicast(u32 destination, const TensorMap& map, Barrier& done, int x, int y, int z, int w) {
  constexpr unsigned short kReceivers = (1 << kBlocks) - 1;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination),
      "l"(&map), "r"(done.address()), "r"(x), "r"(y), "r"(z), "r"(w), "h"(kReceivers)
      : "memory");
}

FUSEDOPS_INLINE void tma_store(const TensorMap& map, u32 source, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1]; cp.async.bulk.commit_group;" ::"l"(
          &map),
      "r"(source), "r"(x), "r"(y)
      : "memory");
}

// Adjacent bytes, a multiple of 16 of them.
FUSEDOPS_INLINE void bulk_load(u32 destination, const void* source, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

// Adds floats atomically to global memory. It counts as a store.
FUSEDOPS_INLINE void bulk_add(float* destination, u32 source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(
          destination),
      "r"(source), "r"(bytes)
      : "memory");
}

// Returns once all but this thread's latest kPending stores have finished reading shared memory.
template <int kPending>
FUSEDOPS_INLINE void tma_wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace fusedops
