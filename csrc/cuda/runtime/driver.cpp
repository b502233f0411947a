#include "cuda/runtime/driver.h"

namespace fusedops::cuda {

const Driver& Driver::get() {
  static const Driver driver = [] {
    if (loaded_library("libtorch_hip.so") != nullptr) {
      throw std::runtime_error("fusedops: the GPU kernels are for NVIDIA cards, and this torch is a ROCm build");
    }
    void* library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (library == nullptr)
      throw std::runtime_error(std::string("fusedops: cannot open NVIDIA's driver: ") + dlerror());
    const Driver opened{library};
    opened.check(opened.init(0), "starting the driver");
    return opened;
  }();
  return driver;
}

void Driver::check(int status, const char* doing) const {
  if (status == 0) return;
  const char* reason = nullptr;
  error_string(status, &reason);
  throw std::runtime_error(std::string("fusedops: CUDA error in ") + doing + ": " + (reason ? reason : "unknown"));
}

}  // namespace fusedops::cuda
