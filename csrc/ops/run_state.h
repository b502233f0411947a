// What the ops share during one call of a run.
#pragma once

#include "cuda/runtime/stream.h"
#include "ops/memory.h"
#include "ops/settled.h"

namespace fusedops::ops {

class Recorder;

struct RunState {
  // While this lives, its thread's ops see `state`. With null they are outside any run.
  class Use {
   public:
    explicit Use(RunState* state) : outer_(std::exchange(current_, state)) {}
    Use(const Use&) = delete;
    ~Use() { current_ = outer_; }

   private:
    RunState* outer_;
  };

  static RunState* current() { return current_; }

  Pool pool;
  RunWrites writes;
  cuda::LaunchLog launches;
  Recorder* recorder = nullptr;

 private:
  static inline thread_local RunState* current_ = nullptr;
};

}  // namespace fusedops::ops
