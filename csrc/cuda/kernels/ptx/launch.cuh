// Programmatic dependent launch: from Hopper on, each of our kernels may start while the one before it still runs.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

// For a kernel whose weights are settled (ops/settled.h). The next one may then start while earlier ones still run.
FUSEDOPS_INLINE void let_next_kernel_start() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Waits until the previous kernel has ended and its writes are visible, and then lets the next one start. Every thread
// of every kernel must call this before it returns, or uses any global memory but settled weights. The compiler may
// move a read-only load (`__ldg`, ld.global.nc) above it, so no kernel that launches early has one.
FUSEDOPS_INLINE void wait_for_previous_kernel() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace fusedops
