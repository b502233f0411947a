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

// Empty unless the user names one.
std::string wanted_build() {
  const char* name = std::getenv("FUSEDOPS_CPU");
  return name == nullptr ? "" : name;
}

const Kernels& choose() {
  const std::vector<const Kernels*> builds = runnable();
  const std::string wanted = wanted_build();
  if (wanted.empty()) return *builds.back();
  std::string names;
  for (const Kernels* build : builds) {
    if (wanted == build->name) return *build;
    names += std::string(names.empty() ? "" : ", ") + build->name;
  }
  throw std::runtime_error("fusedops: FUSEDOPS_CPU is '" + wanted + "', but this processor runs " + names);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

// MKL, which is torch's BLAS on x86, runs at the speed of AVX2 on AMD's processors even if they have AVX-512.
bool takes_long_products() {
  static const bool is_named = !wanted_build().empty();
#ifdef __x86_64__
  // A wrong name is left for the ops to refuse, since the rewrite would take the error for a fault of its own.
  if (!is_named) return &kernels() == &avx512::kKernels && __builtin_cpu_is("amd");
#endif
  return is_named;
}

}  // namespace fusedops::cpu
