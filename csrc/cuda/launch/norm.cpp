#include "cuda/launch/alignment.h"
#include "cuda/launch/launch.h"

namespace fusedops::cuda {
namespace {

constexpr Kernel kNorm = {"norm/norm.cuh", "fusedops_norm"};

struct RowLayout {
  int vector, row_threads, vectors, threads;
  bool resident;
};

// As few threads as hold a row in four vectors each: more loads in flight a thread, and shorter reductions.
RowLayout layout_for(const NormProblem& problem) {
  constexpr int kMinThreads = 128, kMaxThreads = 1024, kMinRowThreads = 8;
  const bool wide_types = problem.x.dtype == Dtype::kFloat32 && problem.y.dtype == Dtype::kFloat32;
  const int vector = widest_vector(
      wide_types && problem.width <= 16384 ? 4 : 8, problem.width,
      {problem.x, problem.residual, problem.weight, problem.bias, problem.y, problem.total, problem.gate});
  const int most = vector == 1 ? 16 : 4, count = problem.width / vector;
  const int row_threads = clamped(power_of_two_at_least(ceil_div(count, most)), kMinRowThreads, kMaxThreads);
  const int vectors = ceil_div(count, row_threads);
  return {vector, row_threads, lesser(vectors, most), greater(row_threads, kMinThreads), vectors <= most};
}

}  // namespace

Variant norm_variant(const NormProblem& problem, const Card& card) {
  const RowLayout layout = layout_for(problem);
  // Without a residual a block has too few loads in flight to fill the H100's memory, whose L2 has room to run ahead.
  constexpr int kPrefetchBytes = 4 << 20;
  const bool prefetches = card.has_wgmma() && layout.resident && problem.residual.dtype == Dtype::kNone;
  const int span_bytes = layout.row_threads * layout.vectors * layout.vector * size_of(problem.x.dtype);
  return {kNorm,
          layout.threads,
          0,
          {{"kX", problem.x.dtype},
           {"kResidual", problem.residual.dtype},
           {"kWeight", problem.weight.dtype},
           {"kBias", problem.bias.dtype},
           {"kGate", problem.gate.dtype},
           {"kVaries", problem.of_weight.varies() || problem.of_bias.varies() || problem.of_gate.varies()},
           {"kTable", problem.rotation.cos.dtype},
           {"kTotal", problem.total.dtype},
           {"kY", problem.y.dtype},
           {"kYCopy", problem.y_copy.dtype},
           {"kRounds", problem.rounded.values.dtype != Dtype::kNone},
           {"kCentered", problem.centered},
           {"kDropout", problem.dropout.is_on()},
           {"kVector", layout.vector},
           {"kVectors", layout.vectors},
           {"kRowThreads", layout.row_threads},
           {"kResident", layout.resident},
           {"kPrefetchRows", prefetches ? kPrefetchBytes / span_bytes : 0}}};
}

bool norm_can_rotate(const NormProblem& problem) {
  const RowRotation& rotation = problem.rotation;
  const int pairs = layout_for(problem).vector / 2;
  return pairs > 0 && rotation.pairs % pairs == 0 && is_aligned(rotation.cos, pairs) && is_aligned(rotation.sin, pairs);
}

void norm(const NormProblem& problem, const Stream& stream) {
  const RowLayout layout = layout_for(problem);
  stream.launch(norm_variant(problem, stream.card()),
                ceil_div<Index>(problem.rows, layout.threads / layout.row_threads), problem);
}

}  // namespace fusedops::cuda
