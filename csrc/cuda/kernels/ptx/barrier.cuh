// Hopper's barriers and register hand-over.
#pragma once

#include "ptx/shared.cuh"

namespace fusedops {

// An mbarrier. A phase ends when its arrivals, and the bytes that they announced, are all in.
class Barrier {
 public:
  FUSEDOPS_INLINE u32 address() const { return shared_address(&state_); }

  FUSEDOPS_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  FUSEDOPS_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  FUSEDOPS_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's `copy_or_zero`s so far have landed.
  FUSEDOPS_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives at the same barrier in another block of the cluster.
  FUSEDOPS_INLINE void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Returns once the phase of this parity has ended. On a fresh barrier, parity 1 has.
  FUSEDOPS_INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra RETRY; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  u64 state_;
};

// Makes initialised barriers visible to the copy engine and to the rest of the cluster.
FUSEDOPS_INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders this thread's ordinary writes to shared memory before later reads by wgmma or TMA.
FUSEDOPS_INLINE void fence_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Named barriers. Number 0 belongs to __syncthreads.
FUSEDOPS_INLINE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

FUSEDOPS_INLINE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
FUSEDOPS_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FUSEDOPS_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace fusedops
