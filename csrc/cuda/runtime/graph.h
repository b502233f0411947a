// Launches that were noted once, made again by one call to the driver.
#pragma once

#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

// A CUDA graph. It holds addresses, and no memory.
class Graph {
 public:
  // Not while the stream is being captured. Nor in a green context, since the graph would use all of the SMs.
  static bool can_launch_on(const Stream& stream);

  Graph(const std::vector<NotedLaunch>& launches, const Stream& stream);
  Graph(const Graph&) = delete;
  ~Graph();

  void launch(const Stream& stream) const;

 private:
  Executable executable_ = nullptr;
};

}  // namespace fusedops::cuda
