#include "ops/recorder.h"

#include <algorithm>

namespace fusedops::ops {
namespace {

// The most that a recording or a replay adds to the peak. A call that needs more keeps the GPU busy by itself.
constexpr Index kMaxBytes = 16 << 20;
constexpr size_t kMinLaunches = 4;

}  // namespace

void Recorder::hold_input(const Tensor& input) {
  if (!has_given_up_) inputs_.push_back(input.memory());
}

void Recorder::note_allocation(const Tensor& allocated) {
  const Memory& memory = *allocated.memory();
  bytes_ += memory.bytes;
  if (has_given_up_ || bytes_ > kMaxBytes || memory.device != device_) return give_up();
  recording_.allocations.push_back({memory.data, memory.bytes / memory.element_bytes, memory.type});
  allocated_.push_back(memory.tensor.share());
}

void Recorder::note_result(const Tensor& result) {
  if (!result) return recording_.results.push_back({-1});
  const auto& all = recording_.allocations;
  const auto found = std::find_if(all.begin(), all.end(), [&](const Recording::Allocation& each) {
    return each.data == result.memory()->data && each.type == result.type;
  });
  if (found == all.end() || !result.is_made_by_a_run()) return give_up();
  recording_.results.push_back({int(found - all.begin()), result.sizes, result.strides, result.offset()});
}

void Recorder::give_up() {
  has_given_up_ = true;
  inputs_.clear();
  allocated_.clear();
}

std::optional<Recording> Recorder::finish(std::vector<cuda::NotedLaunch> launches) {
  if (has_given_up_ || launches.size() < kMinLaunches) return {};
  recording_.launches = std::move(launches);
  return std::move(recording_);
}

}  // namespace fusedops::ops
