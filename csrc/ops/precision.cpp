#include "ops/precision.h"

#include "common/library.h"

namespace fusedops::ops {

// The stable interface has no call for this, so torch's own getter is looked up by its name.
bool allows_tf32() {
  constexpr int kCuda = 1, kMatmul = 3, kTf32 = 2;  // in at::Float32Backend, Float32Op and Float32Precision
  static void* const torch = loaded_library("libtorch_cpu.so");
  static const auto context = reinterpret_cast<void* (*)()>(dlsym(torch, "_ZN2at13globalContextEv"));
  static const auto precision = reinterpret_cast<int (*)(void*, int, int)>(
      dlsym(torch, "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"));
  return context == nullptr || precision == nullptr || precision(context(), kCuda, kMatmul) == kTf32;
}

}  // namespace fusedops::ops
