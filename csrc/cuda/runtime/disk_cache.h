// Compiled kernels on disk. A cache that is missing, damaged or read-only costs a compile and nothing more.
#pragma once

#include <string>

#include "cuda/runtime/compiler.h"

namespace fusedops::cuda {

struct CacheState {
  std::string directory;  // empty when there is nowhere to keep one
  long hits, compiles;    // in this process
};

CacheState cache_state();

// The image of `source` for `target`, from the cache or else compiled and stored.
std::string cached_image(const Compiler& compiler, const std::string& source, const std::string& target);

}  // namespace fusedops::cuda
