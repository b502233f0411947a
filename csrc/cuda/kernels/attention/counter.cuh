// Clears the counter that deals out uneven work. A memset would keep the attention after it from launching early.
#pragma once

#include "ptx/launch.cuh"

namespace fusedops {

extern "C" __global__ void fusedops_attention_counter(int* counter) {
  wait_for_previous_kernel();
  *counter = 0;
}

}  // namespace fusedops
