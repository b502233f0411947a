#include "ops/blas.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "ops/limits.h"

namespace fusedops::ops {
namespace {

// The `out` forms, which autocast leaves alone.
struct Products {
  decltype(&aoti_torch_cpu_mm_out) plain, batched;
  decltype(&aoti_torch_cpu_addmm_out) adding, batched_adding;
};

const Products& products_for(const Call& call) {
  static const Products cpu = {aoti_torch_cpu_mm_out, aoti_torch_cpu_bmm_out, aoti_torch_cpu_addmm_out,
                               aoti_torch_cpu_baddbmm_out};
  if (!call.on_gpu()) return cpu;
  static const Products gpu = {
      torch_cuda_symbol("aoti_torch_cuda_mm_out"), torch_cuda_symbol("aoti_torch_cuda_bmm_out"),
      torch_cuda_symbol("aoti_torch_cuda_addmm_out"), torch_cuda_symbol("aoti_torch_cuda_baddbmm_out")};
  return gpu;
}

Operand addressable(const Call& call, const Operand& x) {
  return x.span() * size_of(x.dtype) >= kLibraryReachBytes && x.span() > x.sizes.elements() ? call.dense_copy(x) : x;
}

}  // namespace

void library_product(const Call& call, const Operand& out, const Operand& left, const Operand& right, const Operand& c,
                     double alpha, double beta) {
  const Operand a = addressable(call, left), b = addressable(call, right);
  const Products& products = products_for(call);
  const bool batched = out.rank() == 3;
  const AOTITorchError failed =
      !c && alpha == 1.0 ? (batched ? products.batched : products.plain)(out.handle(), a.handle(), b.handle())
                         : (batched ? products.batched_adding : products.adding)(
                               out.handle(), (c ? c : out).handle(), a.handle(), b.handle(), c ? beta : 0.0, alpha);
  if (!failed) return;
  // The stable interface gives no cause. The operands are checked, so the library has most often run out of memory.
  std::ostringstream message;
  message << call.op() << ": torch could not multiply " << a.sizes << " by " << b.sizes
          << ". Its library may have found no memory for its own use";
  throw std::runtime_error(message.str());
}

}  // namespace fusedops::ops
