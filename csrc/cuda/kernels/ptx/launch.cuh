// Programmatic dependent launch: from Hopper on, each of our kernels may start while the one before it still runs.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

// Waits until the previous kernel has ended and its writes are visible, and then lets the next one start. Every thread
// of every kernel must call this before it reads or writes global memory, or returns. The compiler may move a
// read-only load (`__ldg`, ld.global.nc) above it, so no kernel that launches early has one.
FUSEDOPS_INLINE void wait_for_previous_kernel() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace fusedops
