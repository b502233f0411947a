// A run's launches follow from its sizes, and from the addresses and layouts of its tensors. Where a call has all those
// in common with an earlier one, it launches that one's kernels as a CUDA graph, and takes none of the steps.
//
// A replay owns no tensor. It asks torch for the same allocations, and goes on only if they lie where they did, as in a
// loop they mostly do. So its results are fresh, and it reads the weights as they are now.
#pragma once

#include <list>
#include <mutex>

#include "cuda/runtime/graph.h"
#include "ops/recorder.h"

namespace fusedops::ops {

// Those of one run, on any thread.
class Replays {
 public:
  struct Outcome {
    std::optional<std::vector<Handle>> results;  // if the call was replayed
    std::optional<Recorder> recorder;            // else, if it is worth recording
  };

  Outcome attempt(const std::vector<int64_t>& sizes, const std::vector<Handle>& inputs);
  void keep(const std::vector<int64_t>& sizes, std::optional<Recording> recording);

  long count() const;  // of the calls that were replayed

 private:
  struct Replay {
    Recording recording;
    std::optional<cuda::Graph> graph;  // made when it is first needed
  };
  struct RecentSizes {
    std::vector<int64_t> sizes;
    int misses = 0;  // in a row
    int rest = 0;    // calls that are not to be looked at
  };

  // Null if they are new. They are the most recent from now on.
  RecentSizes* recall(const std::vector<int64_t>& sizes);
  std::optional<std::vector<Handle>> replay(const std::vector<int64_t>& signature, const cuda::Stream& stream,
                                            int device);

  mutable std::mutex mutex_;
  std::list<RecentSizes> recent_;  // the latest first, in both
  std::list<Replay> replays_;
  long count_ = 0;
};

}  // namespace fusedops::ops
