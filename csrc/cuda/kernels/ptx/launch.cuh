// Programmatic dependent launch: from Hopper on, each of our kernels may start while the one before it still runs.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

// Lets the next kernel start, and waits until the previous one has ended and its writes are visible. Every thread of
// every kernel must call this before it reads or writes global memory, or returns.
FUSEDOPS_INLINE void wait_for_previous_kernel() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}

}  // namespace fusedops
