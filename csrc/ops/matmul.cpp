// The matmul op.
#include "ops/blas.h"
#include "ops/layer.h"

namespace fusedops::ops {
namespace {

Shape broadcast_batch(const Call& call, const Operand& a, const Operand& b) {
  Shape batch(greater(a.rank(), b.rank()) - 2, 1);
  for (const Operand* operand : {&a, &b}) {
    for (int back = 1; back <= operand->rank() - 2; ++back) {
      int64_t& size = batch[batch.size() - back];
      const Index own = operand->size(-2 - back);
      call.require(size == 1 || own == 1 || size == own, "the batch axes of a ", a.sizes, " and b ", b.sizes,
                   " do not broadcast");
      if (own != 1) size = own;
    }
  }
  return batch;
}

Operand as_batch(const Call& call, const Operand& matrices, const Shape& batch) {
  Operand all = matrices.broadcast(batch.followed_by({matrices.size(-2), matrices.size(-1)}));
  if (!all.merged_stride(batch.size())) all = call.dense_copy(all);
  return all.view({batch.elements(), all.size(-2), all.size(-1)},
                  {all.merged_stride(batch.size()).value_or(0), all.stride(-2), all.stride(-1)});
}

Tensor matmul(Tensor left, Tensor right, OptionalTensor shift, OptionalTensor addend, double alpha, double beta,
              const std::string& name) {
  Operand a("a", left), b("b", right), c("c", addend), bias("bias", shift);
  const Call call("matmul", a);
  const Activation activation = activation_named(call, name);
  for (const Operand* operand : {&b, &c, &bias}) call.require_like_first(*operand);
  call.require(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-2), "a has shape ", a.sizes, " and b ", b.sizes,
               ", but they must be [..., m, k] and [..., k, n]");
  const Shape batch = broadcast_batch(call, a, b), shape = batch.followed_by({a.size(-2), b.size(-1)});
  call.require_shape(bias, {b.size(-1)});
  call.require(!c || c.broadcasts_to(shape), "c has shape ", c.sizes, ", which does not broadcast to the result's ",
               shape);

  const bool adds_c = c && beta != 0.0;
  if (b.rank() == 2 && !adds_c && alpha == 1.0)
    return run_layers(call, a, {{transposed(b), bias, {}, {}, {}, activation}})[0];

  const int columns = call.bounded(b.size(-1), "b's last axis");
  Operand y = call.empty(shape, a.type);
  if (shape.elements() == 0) return y;
  if (adds_c) call.copy(y, c);
  const auto operand = [&](const Operand& x) { return b.rank() == 2 ? as_matrix(call, x) : as_batch(call, x, batch); };
  const Operand out = operand(y);
  library_product(call, out, operand(a), operand(b), adds_c ? out : Operand(), alpha, beta);
  run_epilogue(call, {call.rows(y), call.rows(bias), {}, {}, shape.elements() / columns, columns, activation});
  return y;
}

void implement(Library library) { library.add<matmul>("matmul"); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops, library) {
  library.def(
      "matmul(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, float alpha=1.0, float beta=0.0, "
      "str activation='none') -> Tensor");
}

FUSEDOPS_IMPLEMENT(implement)

}  // namespace fusedops::ops
