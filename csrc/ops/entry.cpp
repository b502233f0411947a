#include "ops/entry.h"

#include <map>
#include <stdexcept>

#include "ops/errors.h"
#include "ops/run_state.h"

namespace fusedops::ops {
namespace {

namespace stable = torch::stable::detail;

// The dispatcher's stack, on which the results replace the arguments. Whatever is taken from it is owned.
class StackArguments final : public Arguments {
 public:
  explicit StackArguments(StableIValue* stack) : arguments_(stack), results_(stack) {}

  void take(Tensor& x) override { x = Tensor(Handle(next<AtenTensorHandle>())); }
  void take(OptionalTensor& x) override {
    if (const auto handle = next<std::optional<AtenTensorHandle>>()) static_cast<Tensor&>(x) = Tensor(Handle(*handle));
  }
  void take(bool& x) override { x = next<bool>(); }
  void take(int64_t& x) override { x = next<int64_t>(); }
  void take(double& x) override { x = next<double>(); }
  void take(std::optional<int64_t>& x) override { x = next<std::optional<int64_t>>(); }
  void take(std::optional<double>& x) override { x = next<std::optional<double>>(); }
  void take(Shape& x) override {
    const auto values = next<std::vector<int64_t>>();
    x = Shape(values.data(), values.data() + values.size());
  }

  // torch's own conversion leaks the string.
  void take(std::string& x) override {
    const StringHandle handle = next<StringHandle>();
    const char* characters = nullptr;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
    x = characters;
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  }

  void give(Tensor&& x) override { *results_++ = stable::from(x.handle().release()); }
  void give(OptionalTensor&& x) override {
    *results_++ = stable::from(x ? std::optional(x.handle().release()) : std::nullopt);
  }

 private:
  template <class Value>
  Value next() {
    return stable::to<Value>(*arguments_++);
  }

  StableIValue *arguments_, *results_;
};

std::map<std::string, Entry>& entries() {
  static std::map<std::string, Entry> all;
  return all;
}

}  // namespace

void (*on_bad_argument)(const char*) = nullptr;

Entry entry_named(const std::string& name) {
  const auto found = entries().find(name);
  return found == entries().end() ? nullptr : found->second;
}

void Library::remember(const char* name, Entry entry) { entries()[std::string("fusedops::") + name] = entry; }

void Library::call_on_stack(Entry entry, StableIValue* stack) {
  const RunState::Use outside(nullptr);  // Python can call an op in the middle of a run, from a signal's handler
  StackArguments arguments(stack);
  try {
    entry(arguments);
  } catch (const std::invalid_argument& error) {
    if (on_bad_argument != nullptr) on_bad_argument(error.what());
    throw;
  }
}

}  // namespace fusedops::ops
