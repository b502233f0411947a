#include "ops/replays.h"

#include <algorithm>

#include "ops/call.h"
#include "ops/run_state.h"

namespace fusedops::ops {
namespace {

constexpr size_t kRecentSizes = 8;     // a stream of new shapes records nothing
constexpr size_t kMaxLaunches = 2048;  // in all of a run's recordings

// A caller who keeps each result never gets the same addresses twice, and should not pay for the search.
constexpr int kMaxMisses = 8, kRestingCalls = 256;

bool lie_as_recorded(const std::vector<Tensor>& tensors, const Recording& recording) {
  return std::equal(tensors.begin(), tensors.end(), recording.allocations.begin(), recording.allocations.end(),
                    [](const Tensor& tensor, const Recording::Allocation& recorded) {
                      return tensor.data == recorded.data && tensor.size(0) == recorded.elements &&
                             tensor.type == recorded.type;
                    });
}

std::vector<Handle> results_in(const std::vector<Tensor>& tensors, const Recording& recording) {
  std::vector<Handle> results;
  for (const auto& [allocation, sizes, strides, offset] : recording.results)
    results.push_back(allocation < 0 ? Handle() : tensors[allocation].view(sizes, strides, offset).handle());
  return results;
}

}  // namespace

Replays::Outcome Replays::attempt(const std::vector<int64_t>& sizes, const std::vector<Handle>& inputs) {
  const int device = inputs.empty() ? kCpu : device_of(inputs[0]);
  if (device < 0) return {};
  const std::lock_guard lock(mutex_);
  RecentSizes* recent = recall(sizes);
  if (recent == nullptr) return {};
  if (recent->rest > 0) return --recent->rest, Outcome();

  const RunState::Use outside(nullptr);
  const cuda::Stream stream = current_stream(device);
  if (!cuda::Graph::can_launch_on(stream)) return {};
  std::vector<int64_t> signature = sizes;
  for (const Handle& input : inputs) {
    if (device_of(input) != device) return recent->rest = kRestingCalls, Outcome();
    append_layout(input, signature);
  }
  signature.push_back(device);
  if (auto results = replay(signature, stream, device)) {
    recent->misses = 0;
    return {std::move(results)};
  }
  if (++recent->misses % kMaxMisses == 0) recent->rest = kRestingCalls;
  return {{}, Recorder(std::move(signature), device)};
}

void Replays::keep(const std::vector<int64_t>& sizes, std::optional<Recording> recording) {
  const std::lock_guard lock(mutex_);
  if (!recording) {
    if (RecentSizes* recent = recall(sizes)) recent->rest = kRestingCalls;
    return;
  }
  const size_t room = greater<size_t>(kMaxLaunches / recording->launches.size(), 2);
  replays_.emplace_front().recording = std::move(*recording);
  while (replays_.size() > room) replays_.pop_back();
}

long Replays::count() const {
  const std::lock_guard lock(mutex_);
  return count_;
}

Replays::RecentSizes* Replays::recall(const std::vector<int64_t>& sizes) {
  const auto found =
      std::find_if(recent_.begin(), recent_.end(), [&](const RecentSizes& each) { return each.sizes == sizes; });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
    return &*found;
  }
  recent_.push_front({sizes});
  if (recent_.size() > kRecentSizes) recent_.pop_back();
  return nullptr;
}

// Calls with one signature make the same allocations, so one set of them is tried on all.
std::optional<std::vector<Handle>> Replays::replay(const std::vector<int64_t>& signature, const cuda::Stream& stream,
                                                   int device) {
  std::vector<Tensor> tensors;
  for (auto each = replays_.begin(); each != replays_.end(); ++each) {
    const Recording& recording = each->recording;
    if (recording.signature != signature) continue;
    for (size_t i = tensors.size(); i < recording.allocations.size(); ++i) {
      const Recording::Allocation& allocation = recording.allocations[i];
      tensors.push_back(Tensor::empty("a run", {allocation.elements}, {1}, allocation.type, device));
    }
    if (!lie_as_recorded(tensors, recording)) continue;
    if (!each->graph) each->graph.emplace(recording.launches, stream);
    each->graph->launch(stream);
    replays_.splice(replays_.begin(), replays_, each);
    ++count_;
    return results_in(tensors, recording);
  }
  return {};
}

}  // namespace fusedops::ops
