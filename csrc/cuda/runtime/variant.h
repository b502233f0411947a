// A variant is a kernel and its compile-time choices: types, head size, tile and features, never a shape.
#pragma once

#include <array>
#include <initializer_list>
#include <string>

#include "common/linear.h"
#include "common/types.h"

namespace fusedops::cuda {

struct Kernel {
  const char* file;   // under csrc/cuda/kernels
  const char* entry;  // the __global__ function
};

// One constant of the kernel's `Config`. Names are literals and values are numbers, so no caller's text reaches the
// compiler.
struct Setting {
  const char* type = nullptr;
  const char* name = nullptr;
  int value = 0;

  Setting() = default;
  Setting(const char* name, int value) : type("int"), name(name), value(value) {}
  Setting(const char* name, bool value) : type("bool"), name(name), value(value) {}
  Setting(const char* name, Dtype value) : type("Dtype"), name(name), value(int(value)) {}
  Setting(const char* name, Activation value) : type("Activation"), name(name), value(int(value)) {}
};

struct Variant {
  static constexpr int kMaxSettings = 24;

  Variant(const Kernel& kernel, int threads, int shared_bytes, std::initializer_list<Setting> settings)
      : kernel(&kernel), threads(threads), shared_bytes(shared_bytes) {
    add(settings);
  }

  void add(std::initializer_list<Setting> more) {
    for (const Setting& setting : more) settings.at(count++) = setting;
  }

  // Such as "fusedops_norm kX=3 kResidual=3 ...".
  std::string name() const;

  // The translation unit for a card that may use the instructions of `arch`.
  std::string source(int arch) const;

  const Kernel* kernel;
  int threads, shared_bytes;
  int count = 0;
  std::array<Setting, kMaxSettings> settings;
};

}  // namespace fusedops::cuda
