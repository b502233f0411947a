// What happens when torch cannot allocate a result.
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
// So the Python module sets this, to throw what Python sees as torch's own error.
__attribute__((visibility("default"))) extern void (*on_failed_allocation)(const FailedAllocation&);

}  // namespace fusedops::ops
