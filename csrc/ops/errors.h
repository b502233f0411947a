// Hooks that give the ops' errors their types in Python. The Python module sets them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fusedops::ops {

struct FailedAllocation {
  std::string op;
  std::vector<int64_t> sizes;
  int element_bytes;
  std::string device;
};

// The stable interface turns every failure into one error code, but programs catch running out of memory by its type.
// This throws what Python sees as torch's own error.
__attribute__((visibility("default"))) extern void (*on_failed_allocation)(const FailedAllocation&);

// This throws a ValueError, where torch 2.16 would turn std::invalid_argument into a RuntimeError.
__attribute__((visibility("default"))) extern void (*on_bad_argument)(const char* message);

}  // namespace fusedops::ops
