#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace fusedops::cpu {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

// Narrowest first.
std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> builds = {&portable::kKernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) builds.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    builds.push_back(&avx512::kKernels);
  }
#endif
  return builds;
}

const Kernels& choose() {
  const std::vector<const Kernels*> builds = runnable();
  const char* wanted = std::getenv("FUSEDOPS_CPU");
  if (wanted == nullptr || *wanted == '\0') return *builds.back();
  std::string names;
  for (const Kernels* build : builds) {
    if (std::string(wanted) == build->name) return *build;
    names += std::string(names.empty() ? "" : ", ") + build->name;
  }
  throw std::runtime_error(std::string("fusedops: FUSEDOPS_CPU is '") + wanted + "', but this processor runs " + names);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

}  // namespace fusedops::cpu
