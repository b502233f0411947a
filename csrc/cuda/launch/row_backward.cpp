// The kernels of training that are bound by memory: the norms' and activations' backward, and the loss.
#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kNorm = {"norm/backward.cuh", "fusedops_norm_backward"};
constexpr Kernel kActivation = {"linear/backward.cuh", "fusedops_linear_activation_backward"};
constexpr Kernel kSums = {"sums/columns.cuh", "fusedops_column_sums"};
constexpr Kernel kLoss = {"linear/loss.cuh", "fusedops_linear_loss"};
constexpr int kThreads = 256, kSumColumns = 8;

struct NormLayout {
  int vector, vectors, row_threads, threads;
  int resident_threads;  // on one SM, which sets the registers that each may have
  bool resident;
};

// A thread holds three rows and two sums, so it takes only 8 columns, or 16 with twice the registers.
NormLayout layout_for(const NormGradients& problem) {
  constexpr int kMinThreads = 128, kMaxThreads = 512, kMinRowThreads = 8;
  const int width = problem.sums.columns;
  const bool wide_types = problem.total.dtype == Dtype::kFloat32;
  const int vector = widest_vector(
      wide_types ? 4 : 8, width,
      {problem.total, problem.weight, problem.dy, problem.dy_copy, problem.d_total, problem.dx, problem.gate});
  const int row_threads = clamped(power_of_two_at_least(ceil_div(width, 8)), kMinRowThreads, kMaxThreads);
  const int columns = ceil_div(width, row_threads);
  const bool resident = columns <= (vector == 1 ? 8 : 16), heavy = columns > 8 || vector == 1 || row_threads > 256;
  return {vector,
          resident ? ceil_div(columns, vector) : 1,
          row_threads,
          greater(row_threads, kMinThreads),
          heavy ? 512 : 768,
          resident};
}

int vector_for(const ActivationGradients& problem) {
  return widest_vector(kWidestAccess / size_of(problem.dy.dtype), problem.sums.columns,
                       {problem.dy, problem.before, problem.up});
}

void finish_sums(const ColumnSums& sums, const Stream& stream) {
  if (!sums.wants_any()) return;
  stream.launch(column_sums_variant(), Index(ColumnSums::kMaxSums) * ceil_div(sums.columns, kSumColumns), sums);
}

}  // namespace

Variant column_sums_variant() { return {kSums, 2 * kThreads, 0, {{"kColumns", kSumColumns}}}; }

Variant norm_backward_variant(const NormGradients& problem) {
  const NormLayout layout = layout_for(problem);
  return {kNorm,
          layout.threads,
          0,
          {{"kTotal", problem.total.dtype},
           {"kWeight", problem.weight.dtype},
           {"kGate", problem.gate.dtype},
           {"kVaries", problem.of_weight.varies() || problem.of_gate.varies()},
           {"kDy", problem.dy.dtype},
           {"kDyCopy", problem.dy_copy.dtype},
           {"kDTotal", problem.d_total.dtype},
           {"kDx", problem.dx.dtype},
           {"kDResidual", problem.d_residual.dtype},
           {"kWeightGradient", problem.sums.wants(0)},
           {"kBiasGradient", problem.sums.wants(1)},
           {"kCentered", problem.centered},
           {"kDropout", problem.dropout.is_on()},
           {"kVector", layout.vector},
           {"kVectors", layout.vectors},
           {"kRowThreads", layout.row_threads},
           {"kResidentThreads", layout.resident_threads},
           {"kResident", layout.resident}}};
}

void norm_backward(NormGradients problem, const Stream& stream, const Workspace& workspace) {
  const NormLayout layout = layout_for(problem);
  const int block_rows = layout.threads / layout.row_threads;
  const int blocks = lesser<Index>(ceil_div<Index>(problem.rows, block_rows),
                                   stream.card().sms * (layout.resident_threads / layout.threads));
  problem.sums.workers = blocks * block_rows;
  if (problem.sums.wants_any()) problem.sums.partials = static_cast<float*>(workspace(problem.sums.partial_count()));
  stream.launch(norm_backward_variant(problem), blocks, problem);
  finish_sums(problem.sums, stream);
}

Variant activation_backward_variant(const ActivationGradients& problem) {
  return {kActivation,
          kThreads,
          0,
          {{"kType", problem.dy.dtype},
           {"kVector", vector_for(problem)},
           {"kActivation", problem.activation},
           {"kGated", problem.up.dtype != Dtype::kNone},
           {"kSums", problem.sums.wants_any()}}};
}

// Without sums each row has a worker of its own. With them, there are just enough to fill the card.
void activation_backward(ActivationGradients problem, const Stream& stream, const Workspace& workspace) {
  constexpr int kResidentThreads = 1024, kMostWorkers = 1 << 28;
  ColumnSums& sums = problem.sums;
  const Index row_threads = sums.columns / vector_for(problem);
  const Index filling = greater<Index>(stream.card().sms * kResidentThreads / row_threads, 1);
  sums.workers = lesser<Index>(problem.rows, sums.wants_any() ? filling : kMostWorkers);
  if (sums.wants_any()) sums.partials = static_cast<float*>(workspace(sums.partial_count()));
  stream.launch(activation_backward_variant(problem), ceil_div<Index>(sums.workers * row_threads, kThreads), problem);
  finish_sums(sums, stream);
}

// Long rows get the largest block, so that few enough are in flight to stay in L2.
Variant loss_variant(const LossProblem& problem) {
  const Dtype dtype = problem.logits.dtype;
  int vector = kWidestAccess / size_of(dtype);
  while (!is_aligned(problem.logits, vector)) vector /= 2;
  return {kLoss,
          problem.classes > 16384 ? 4 * kThreads : kThreads,
          0,
          {{"kType", dtype}, {"kVector", vector}, {"kSqueezed", problem.is_squeezed()}}};
}

void loss(const LossProblem& problem, const Stream& stream) {
  stream.launch(loss_variant(problem), problem.rows, problem);
}

}  // namespace fusedops::cuda
