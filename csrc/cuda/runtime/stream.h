// Launching kernels on one stream of one device.
#pragma once

#include <functional>
#include <initializer_list>
#include <vector>

#include "cuda/kernels/launch_params.h"
#include "cuda/runtime/card.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/variant.h"

namespace fusedops::cuda {

// One axis of a tensor that TMA reads or writes, after the dense one.
struct MapAxis {
  Index size, stride;
};

// A launch's blocks, and how many form a cluster if the kernel does not fix that itself.
struct Grid {
  Grid(Index blocks, int cluster = 1) : blocks(blocks), cluster(cluster) {}

  Index blocks;
  int cluster;
};

// All that the driver needs to start a kernel, but for its argument.
struct Launch {
  Function function;
  Grid grid;
  int threads, shared_bytes;

  // Gives the driver's status.
  int submit(const Card& card, void* stream, const void* params) const;
};

struct NotedLaunch {
  Launch launch;
  std::vector<char> params;
};

struct LaunchLog {
  long count = 0;
  bool takes_notes = false;
  std::vector<NotedLaunch> notes;
};

// Launches in the caller's context, as torch does, so that both are ordered inside a green context too. A thread with
// no context on this device gets the primary one while this lives.
class Stream {
 public:
  Stream(int device, void* handle, LaunchLog* log);  // which may be null
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  const Card& card() const { return card_; }
  void* handle() const { return handle_; }
  bool is_primary(Context context) const;

  // `params` is the kernel's one argument. On its first use the variant is loaded, and with it its `relatives`: those
  // that serve the same call at other sizes, so that a new size never waits for the compiler.
  using Relatives = std::function<std::vector<Variant>()>;
  template <class Params>
  void launch(const Variant& variant, Grid grid, const Params& params, const Relatives& relatives = {}) const {
    launch_bytes(variant, grid, reinterpret_cast<const char*>(&params), sizeof(Params), relatives);
  }

  // Compiles, side by side, those that are neither loaded nor cached.
  void load(const std::vector<Variant>& variants) const;

  // For 16-bit elements, moved in swizzled boxes of kBoxColumns by `box_rows`.
  TensorMap tensor_map(void* data, Index columns, std::initializer_list<MapAxis> axes, int box_rows) const;

 private:
  void launch_bytes(const Variant& variant, Grid grid, const char* params, size_t bytes,
                    const Relatives& relatives) const;

  const Card& card_;
  struct Device& device_;
  void* handle_;
  LaunchLog* log_;
  bool switched_;
};

}  // namespace fusedops::cuda
