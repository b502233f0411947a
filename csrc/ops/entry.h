// How an op's function is called: by torch's dispatcher, or as a step of a run.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "ops/tensor.h"

namespace fusedops::ops {

// Gives one call's arguments in order, and then takes its results in order.
class Arguments {
 public:
  virtual void take(Tensor&) = 0;
  virtual void take(OptionalTensor&) = 0;
  virtual void take(bool&) = 0;
  virtual void take(int64_t&) = 0;
  virtual void take(double&) = 0;
  virtual void take(std::optional<int64_t>&) = 0;
  virtual void take(std::optional<double>&) = 0;
  virtual void take(std::string&) = 0;
  virtual void take(Shape&) = 0;
  virtual void give(Tensor&&) = 0;
  virtual void give(OptionalTensor&&) = 0;

  // A struct that stands for several arguments.
  template <class Several>
  auto take(Several& several) -> decltype(several.take_from(*this)) {
    several.take_from(*this);
  }

  template <class... Results>
  void give(std::tuple<Results...>&& results) {
    std::apply([this](Results&... each) { (give(std::move(each)), ...); }, results);
  }

 protected:
  ~Arguments() = default;
};

using Entry = void (*)(Arguments&);

template <class Result, class... Parameters>
void call_with(Result (*function)(Parameters...), Arguments& arguments) {
  std::tuple<std::decay_t<Parameters>...> values;
  std::apply([&](auto&... each) { (arguments.take(each), ...); }, values);
  if constexpr (std::is_void_v<Result>) {
    std::apply(function, std::move(values));
  } else {
    arguments.give(std::apply(function, std::move(values)));
  }
}

template <auto kFunction>
void entry_of(Arguments& arguments) {
  call_with(kFunction, arguments);
}

// Null if no op has this name.
Entry entry_named(const std::string& name);

// Registers functions as the kernels of ops, for one device and for runs.
class Library {
 public:
  explicit Library(torch::stable::detail::StableLibrary& library) : library_(library) {}

  template <auto kFunction>
  void add(const char* name) {
    remember(name, entry_of<kFunction>);
    library_.impl(name, [](StableIValue* stack, uint64_t, uint64_t) { call_on_stack(entry_of<kFunction>, stack); });
  }

 private:
  static void remember(const char* name, Entry entry);
  static void call_on_stack(Entry entry, StableIValue* stack);

  torch::stable::detail::StableLibrary& library_;
};

}  // namespace fusedops::ops

// One function serves both devices: each op picks its kernel from its first tensor.
#define FUSEDOPS_IMPLEMENT(implement)                                                \
  STABLE_TORCH_LIBRARY_IMPL(fusedops, CPU, library) { implement(Library(library)); } \
  STABLE_TORCH_LIBRARY_IMPL(fusedops, CUDA, library) { implement(Library(library)); }
