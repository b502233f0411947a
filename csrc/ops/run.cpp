#include "ops/run.h"

#include <chrono>
#include <stdexcept>

#include "ops/replays.h"
#include "ops/run_state.h"
#include "ops/run_steps.h"

namespace fusedops::ops {

struct Run::Step {
  std::string name;
  Entry entry;
  bool is_profiled;
  std::vector<StepArgument> arguments;
  std::vector<int> results, frees;
};

namespace {

namespace stable = torch::stable::detail;

struct Handover {
  std::vector<Handle> inputs, results;
  std::vector<Handle> unread;  // these two hold what no step has freed
  std::vector<SharedMemory> spent;
};

thread_local Handover handover;

// One call of a run: its tensors, and the step that it has reached.
class Frame final : public Arguments {
 public:
  Frame(std::vector<Handle>& inputs, int slots, const std::vector<int64_t>& sizes, Recorder* recorder)
      : inputs_(inputs), slots_(slots), sizes_(sizes) {
    state_.recorder = recorder;
    state_.launches.takes_notes = recorder != nullptr;
  }

  void perform(const Run::Step& step) {
    step_ = &step, taken_ = given_ = 0;
    step.entry(*this);
    for (const int slot : step.frees) slots_.at(slot) = {};
  }

  // An input is read only when it is first needed, so that the first launch does not wait for every weight.
  const Tensor& tensor(int slot) {
    if (size_t(slot) < inputs_.size() && inputs_[slot]) {
      slots_.at(slot) = Tensor(std::move(inputs_[slot]));
      if (state_.recorder) state_.recorder->hold_input(slots_[slot]);
    }
    return slots_.at(slot);
  }

  void take(Tensor& x) override {
    x = tensor(next<int>());
    if (!x) throw std::invalid_argument(step_->name + ": a tensor is absent");
  }
  void take(OptionalTensor& x) override {
    if (!skips_none()) static_cast<Tensor&>(x) = tensor(next<int>());
  }
  void take(bool& x) override { x = next<bool>(); }
  void take(int64_t& x) override { x = sizes_.at(next<std::vector<int>>().at(0)); }
  void take(double& x) override { x = next<double>(); }
  void take(std::optional<int64_t>& x) override {
    if (!skips_none()) take(x.emplace());
  }
  void take(std::optional<double>& x) override {
    if (!skips_none()) take(x.emplace());
  }
  void take(std::string& x) override { x = next<std::string>(); }
  void take(Shape& x) override {
    const std::vector<int>& places = next<std::vector<int>>();
    x = Shape(places.size(), 0);
    for (size_t axis = 0; axis < places.size(); ++axis) x[axis] = sizes_.at(places[axis]);
  }

  void give(Tensor&& x) override { slots_.at(step_->results.at(given_++)) = std::move(x); }
  void give(OptionalTensor&& x) override { give(static_cast<Tensor&&>(x)); }

  std::optional<Recording> finish_recording(const std::vector<int>& results) {
    for (const int slot : results) state_.recorder->note_result(tensor(slot));
    return std::exchange(state_.recorder, nullptr)->finish(std::move(state_.launches.notes));
  }

  // Of the inputs that are still in their slots.
  std::vector<SharedMemory> memory_of_inputs() const {
    std::vector<SharedMemory> memory(inputs_.size());
    for (size_t slot = 0; slot < inputs_.size(); ++slot) memory[slot] = slots_[slot].memory();
    return memory;
  }

 private:
  template <class Value>
  const Value& next() {
    return std::get<Value>(step_->arguments.at(taken_++));
  }

  bool skips_none() {
    const bool is_none = std::holds_alternative<std::monostate>(step_->arguments.at(taken_));
    taken_ += is_none;
    return is_none;
  }

  std::vector<Handle>& inputs_;
  RunState state_;
  const RunState::Use use_{&state_};
  std::vector<Tensor> slots_;
  const std::vector<int64_t>& sizes_;
  const Run::Step* step_ = nullptr;
  size_t taken_ = 0, given_ = 0;
};

// What the dispatcher tells a profiler of a call.
class ProfiledCall {
 public:
  ProfiledCall(const Run::Step& step, Frame& frame) {
    if (!step.is_profiled) return;
    std::vector<C10IValueHandle> inputs;
    for (size_t i = 0; i < step.arguments.size(); ++i) {
      const int* slot = std::get_if<int>(&step.arguments[i]);
      TORCH_ERROR_CODE_CHECK(slot && frame.tensor(*slot)
                                 ? aoti_torch_tensor_to_ivalue(frame.tensor(*slot).handle(), &inputs.emplace_back())
                                 : aoti_torch_str_to_ivalue("", &inputs.emplace_back()));
    }
    const auto status = aoti_record_function_start(step.name.c_str(), nullptr, inputs.data(), inputs.size(), &record_);
    for (const C10IValueHandle input : inputs) aoti_torch_delete_c10_value_object(input);
    TORCH_ERROR_CODE_CHECK(status);
  }
  ProfiledCall(const ProfiledCall&) = delete;
  ~ProfiledCall() {
    if (record_ != nullptr) aoti_record_function_end(record_);
  }

 private:
  AtenRecordFunctionHandle record_ = nullptr;
};

void hold(StableIValue* stack, uint64_t, uint64_t) {
  const auto given = stable::to<std::vector<AtenTensorHandle>>(stack[0]);
  handover.inputs = std::vector<Handle>(given.begin(), given.end());
}

void results(StableIValue* stack, uint64_t, uint64_t) {
  std::vector<std::optional<AtenTensorHandle>> given;
  for (Handle& each : std::exchange(handover.results, {}))
    given.push_back(each ? std::optional(each.release()) : std::nullopt);
  stack[0] = stable::from(given);
}

}  // namespace

Run::Run(const std::vector<StepText>& steps, int inputs, int slots, std::vector<int> results)
    : inputs_(inputs),
      slots_(greater(slots, inputs)),
      results_(std::move(results)),
      replays_(std::make_unique<Replays>()) {
  for (const auto& [name, arguments, outputs, frees] : steps) {
    const Entry entry = has_op(name) ? entry_named(name) : step_named(name);
    if (entry == nullptr) throw std::invalid_argument("fusedops: a run cannot call " + name);
    steps_.push_back({name, entry, name.find("::") != std::string::npos, arguments, outputs, frees});
  }
}

Run::~Run() = default;

long Run::replayed_calls() const { return replays_->count(); }

bool Run::has_op(const std::string& name) { return entry_named(name) != nullptr; }

void Run::execute(const std::vector<int64_t>& sizes, bool is_profiling, const std::function<void()>& poll) const {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kPollPeriod(50);
  std::vector<Handle> inputs = std::exchange(handover.inputs, {}), results;
  if (int(inputs.size()) != inputs_) throw std::invalid_argument("fusedops: a run was not given its inputs");

  auto [replayed, recorder] = is_profiling ? Replays::Outcome() : replays_->attempt(sizes, inputs);
  if (replayed) {
    handover.results = std::move(*replayed);
    handover.unread = std::move(inputs);
    return;
  }

  Frame frame(inputs, slots_, sizes, recorder ? &*recorder : nullptr);
  Clock::time_point polled = Clock::now();
  for (const Step& step : steps_) {
    if (step.is_profiled && Clock::now() - polled > kPollPeriod) poll(), polled = Clock::now();
    std::optional<ProfiledCall> profiled;
    if (is_profiling) profiled.emplace(step, frame);
    frame.perform(step);
  }
  if (recorder) replays_->keep(sizes, frame.finish_recording(results_));
  for (const int slot : results_) results.push_back(frame.tensor(slot) ? frame.tensor(slot).handle() : Handle());
  handover.spent = frame.memory_of_inputs();
  handover.results = std::move(results);
  handover.unread = std::move(inputs);
}

void Run::drop_inputs() { std::exchange(handover.unread, {}), std::exchange(handover.spent, {}); }

// These compute nothing, so a profile that is filtered by "fusedops" should not show them.
STABLE_TORCH_LIBRARY(fused_run, library) {
  library.def("hold(Tensor[] inputs) -> ()");
  library.def("results() -> Tensor(a)?[]");  // they may be views of one another, or of an input
}

STABLE_TORCH_LIBRARY_IMPL(fused_run, CompositeExplicitAutograd, library) {
  library.impl("hold", hold);
  library.impl("results", results);
}

}  // namespace fusedops::ops
