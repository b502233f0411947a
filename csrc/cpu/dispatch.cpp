#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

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
void attention_on_vector_pairs(const AttentionProblem& problem, Index begin, Index end);
void attention_on_tiles(const AttentionProblem& problem, Index begin, Index end);
void product_on_tiles(const PairProduct& problem, int worker, ScratchLine* scratch);
}  // namespace avx512

namespace {

#if defined(__x86_64__) && FUSEDOPS_HAS_PAIRS
// AVX-512's build, with products of bf16 pairs.
void add_pair_builds(std::vector<Kernels>& builds) {
  const auto add = [&](const char* name, decltype(Kernels::attention) attention) {
    builds.push_back(avx512::kKernels);
    builds.back().name = name;
    builds.back().attention = attention;
  };
  if (__builtin_cpu_supports("avx512bf16")) add("avx512bf16", avx512::attention_on_vector_pairs);
  // Linux lets a process use the tiles only once it has asked.
  constexpr unsigned kFeatures = 7, kAmxBfloat16 = 1 << 22, kAskForState = 0x1023, kTileData = 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(kFeatures, 0, &eax, &ebx, &ecx, &edx);
  if (edx & kAmxBfloat16 && syscall(SYS_arch_prctl, kAskForState, kTileData) == 0) {
    add("amx", avx512::attention_on_tiles);
    builds.back().pair_product = avx512::product_on_tiles;
  }
}
#else
[[maybe_unused]] void add_pair_builds(std::vector<Kernels>&) {}
#endif

// Narrowest first.
std::vector<Kernels> runnable() {
  std::vector<Kernels> builds = {portable::kKernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) builds.push_back(avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    builds.push_back(avx512::kKernels);
    add_pair_builds(builds);
  }
#endif
  return builds;
}

// Empty unless the user names one.
std::string wanted_build() {
  const char* name = std::getenv("FUSEDOPS_CPU");
  return name == nullptr ? "" : name;
}

Kernels choose() {
  const std::vector<Kernels> builds = runnable();
  const std::string wanted = wanted_build();
  if (wanted.empty()) return builds.back();
  std::string names;
  for (const Kernels& build : builds) {
    if (wanted == build.name) return build;
    names += std::string(names.empty() ? "" : ", ") + build.name;
  }
  throw std::runtime_error("fusedops: FUSEDOPS_CPU is '" + wanted + "', but this processor runs " + names);
}

}  // namespace

const Kernels& kernels() {
  static const Kernels chosen = choose();
  return chosen;
}

// MKL, which is torch's BLAS on x86, runs at the speed of AVX2 on AMD's processors even if they have AVX-512.
bool takes_long_products() {
  static const bool is_named = !wanted_build().empty();
#ifdef __x86_64__
  // A wrong name is left for the ops to refuse, since the rewrite would take the error for a fault of its own.
  if (!is_named) return kernels().long_product == avx512::kKernels.long_product && __builtin_cpu_is("amd");
#endif
  return is_named;
}

}  // namespace fusedops::cpu
