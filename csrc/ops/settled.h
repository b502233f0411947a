// Which tensors no kernel that may still be running can write. A kernel may read those before its wait: see
// cuda/kernels/ptx/launch.cuh.
#pragma once

#include <utility>
#include <vector>

#include "ops/tensor.h"

namespace fusedops::ops {

// Follows one run of this thread. Outside a run nothing is settled, since any kernel may have come before.
class RunWrites {
 public:
  // With `is_run` false, it hides the run that this thread is in the middle of.
  explicit RunWrites(bool is_run = true);
  RunWrites(const RunWrites&) = delete;
  ~RunWrites();

  // For a tensor that a step writes and has not made itself.
  static void note(const Tensor& written);

  // The run's first launch waits for all that came before the run, and only then lets the next one start. From there
  // on, an input is settled unless a step has written to its memory. So is an absent tensor.
  static bool is_settled(const Tensor& x);

 private:
  RunWrites* outer_;
  long launches_before_;
  std::vector<std::pair<const char*, const char*>> written_;
};

}  // namespace fusedops::ops
