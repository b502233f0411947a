// Notes what one call of a run does on a GPU, so that ops/replays.h can do it again.
#pragma once

#include <optional>
#include <vector>

#include "cuda/runtime/stream.h"
#include "ops/tensor.h"

namespace fusedops::ops {

struct Recording {
  struct Allocation {
    const void* data;
    Index elements;
    ScalarType type;
  };
  struct Result {
    int allocation;  // -1 if the result is absent
    Shape sizes, strides;
    Index offset;
  };

  std::vector<int64_t> signature;  // the call's sizes, and each input's address and layout
  std::vector<Allocation> allocations;
  std::vector<Result> results;
  std::vector<cuda::NotedLaunch> launches;
};

// A replay allocates everything before its one launch. To get the same addresses from torch, the call that is recorded
// gives nothing back to torch until it ends.
class Recorder {
 public:
  Recorder(std::vector<int64_t> signature, int device) : recording_{std::move(signature)}, device_(device) {}

  void hold_input(const Tensor& input);
  void note_allocation(const Tensor& allocated);
  void note_result(const Tensor& result);

  // For a call in which torch does any of the work, which only the ops' own code can repeat.
  void give_up();

  // Nothing if the call cannot be replayed, or would gain little.
  std::optional<Recording> finish(std::vector<cuda::NotedLaunch> launches);

 private:
  Recording recording_;
  int device_;
  bool has_given_up_ = false;
  Index bytes_ = 0;
  std::vector<SharedMemory> inputs_;
  std::vector<Handle> allocated_;  // not as `SharedMemory`, which would keep the pool from using them again
};

}  // namespace fusedops::ops
