#include "ops/dropout.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <cmath>

#include "ops/limits.h"

namespace fusedops::ops {

Dropout dropout_of(const Call& call, double probability, Operand& seed) {
  call.require(probability >= 0 && probability <= 1, "dropout_p is ", probability, ", but must be from 0 to 1");
  if (probability == 0) return {nullptr, 0, 1.f};
  if (!seed) {
    constexpr int64_t kCount = 1;
    decltype(&aoti_torch_cpu_randint_low_out) draw = aoti_torch_cpu_randint_low_out;
    if (call.on_gpu()) draw = torch_cuda_symbol("aoti_torch_cuda_randint_low_out");
    seed = call.empty({kCount}, ScalarType::Long);
    TORCH_ERROR_CODE_CHECK(draw(seed.handle(), 0, kSeeds, &kCount, 1));
  }
  call.require_on_device(seed);
  call.require(seed.type == ScalarType::Long && seed.sizes.elements() == 1, "seed must be one int64");
  return {static_cast<const unsigned long long*>(seed.data),
          unsigned(std::lround(probability * (1 << Dropout::kDrawBits))),
          probability == 1 ? 0.f : float(1 / (1 - probability))};
}

}  // namespace fusedops::ops
