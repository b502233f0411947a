// A run: many calls of our ops, and the views, checks and plain products between them, made without Python or torch's
// dispatcher. patterns/inductor/runs.py writes its steps. This header needs none of torch's.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace fusedops::ops {

// None, a flag, a tensor's slot, a float, a string, or integers by their places among the sizes of the call.
using StepArgument = std::variant<std::monostate, bool, int, double, std::string, std::vector<int>>;

// What to call, its arguments, the slots of its results, and the slots that nothing reads after it.
using StepText = std::tuple<std::string, std::vector<StepArgument>, std::vector<int>, std::vector<int>>;

// The stable interface passes tensors only to and from ops. So `fused_run::hold` takes the inputs of a thread's next
// call, and `fused_run::results` gives the results of its last.
class __attribute__((visibility("default"))) Run {
 public:
  // The inputs lie in the first slots.
  Run(const std::vector<StepText>& steps, int inputs, int slots, std::vector<int> results);
  ~Run();

  // For a profiler, no call is replayed, and it sees each op's tensors. `poll` is called every 50 ms or so.
  void execute(const std::vector<int64_t>& sizes, bool is_profiling, const std::function<void()>& poll) const;

  // Dropping a tensor that Python knows takes its lock, for which a busy process makes a thread wait. So the inputs
  // that no step frees stay until this is called, with the lock held.
  static void drop_inputs();

  // How many of its calls were launched as a CUDA graph: see ops/replays.h.
  long replayed_calls() const;

  static bool has_op(const std::string& name);

  struct Step;

 private:
  std::vector<Step> steps_;
  int inputs_, slots_;
  std::vector<int> results_;
  std::unique_ptr<class Replays> replays_;
};

}  // namespace fusedops::ops
