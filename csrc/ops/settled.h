// Which tensors no kernel that may still be running can write. A kernel may read those before its wait: see
// cuda/kernels/ptx/launch.cuh.
#pragma once

#include <utility>
#include <vector>

#include "ops/tensor.h"

namespace fusedops::ops {

// The bytes that a run's steps have written, in tensors that the run did not make.
using RunWrites = std::vector<std::pair<const char*, const char*>>;

void note_write(const Tensor& written);

// Outside a run nothing is settled, since any kernel may have come before. A run's first launch waits for all that
// came before the run, and only then lets the next one start. From there on, an input is settled unless a step has
// written to its memory. So is an absent tensor.
bool is_settled(const Tensor& x);

}  // namespace fusedops::ops
