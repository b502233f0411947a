// Add and LayerNorm or RMSNorm. kRowThreads threads share a row, and hold it in registers between the passes.
// A row too wide for that is read again for each pass (kResident is false).
#pragma once

#include "common/norm.h"
#include "ptx/launch.cuh"
#include "ptx/math.cuh"
#include "ptx/shared.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kVector = Config::kVector, kVectors = Config::kVectors, kRowThreads = Config::kRowThreads;
constexpr int kSpan = kRowThreads * kVectors * kVector;  // the columns that a row's threads hold at once
constexpr bool kAdds = Config::kResidual != Dtype::kNone;
using Total = Vector<Config::kTotal, kVector>;

// Sums over a row's threads. Each call site has a slot of its own, so one barrier is enough.
template <int kSlot>
FUSEDOPS_INLINE float2 row_sum(float2 value) {
  constexpr int kLanes = lesser(kRowThreads, kWarpSize), kRowWarps = kRowThreads / kLanes;
  value = {lane_sum<kLanes>(value.x), lane_sum<kLanes>(value.y)};
  if constexpr (kRowWarps > 1) {
    __shared__ float2 partial[Config::kThreads / kWarpSize];
    const int warp = threadIdx.x / kWarpSize;
    if (lane_index() == 0) partial[warp] = value;
    __syncthreads();
    value = partial[warp / kRowWarps * kRowWarps + lane_index() % kRowWarps];
    value = {lane_sum<kRowWarps>(value.x), lane_sum<kRowWarps>(value.y)};
  }
  return value;
}

class Row {
 public:
  // Threads past the last row see a row of no columns, and still take part in the sums.
  FUSEDOPS_INLINE Row(const NormProblem& problem, Index row)
      : problem_(problem), row_(row), width_(row < problem.rows ? problem.width : 0) {
    if constexpr (Config::kResident) load(0);
  }

  // Calls visit(values, column) for each of this thread's vectors.
  template <class Visit>
  FUSEDOPS_INLINE void each(Visit visit) {
    for (int start = 0; start < (Config::kResident ? 1 : width_); start += kSpan) {
      if constexpr (!Config::kResident) load(start);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (column(start, v) < width_) visit(totals_[v], column(start, v));
      }
    }
  }

 private:
  FUSEDOPS_INLINE static int column(int start, int v) {
    return start + (v * kRowThreads + threadIdx.x % kRowThreads) * kVector;
  }

  // Starts a later block's row on its way to L2, which keeps memory busy while this block reduces.
  FUSEDOPS_INLINE void prefetch(Index row) const {
    constexpr int kStep = 64 / size_of(Config::kX);
    if (row >= problem_.rows) return;
    const auto* x = static_cast<const Element<Config::kX>*>(problem_.x.data) + row * problem_.x.stride;
#pragma unroll
    for (int column = threadIdx.x % kRowThreads * kStep; column < kSpan; column += kRowThreads * kStep) {
      if (column < width_) prefetch_to_l2(x + column);
    }
  }

  FUSEDOPS_INLINE void load(int start) {
    Vector<Config::kX, kVector> x[kVectors] = {};
    Vector<Config::kResidual, kVector> residual[kVectors] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (column(start, v) >= width_) continue;
      x[v] = x[v].load(problem_.x.data, row_ * problem_.x.stride + column(start, v));
      if constexpr (kAdds) {
        residual[v] = residual[v].load(problem_.residual.data, row_ * problem_.residual.stride + column(start, v));
      }
    }
    if constexpr (Config::kPrefetchRows > 0) prefetch(row_ + Config::kPrefetchRows);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kAdds) {
        float sums[kVector];
#pragma unroll
        for (int i = 0; i < kVector; ++i) sums[i] = x[v][i] + residual[v][i];
        totals_[v] = Total::round(sums);
        if (problem_.total.data != nullptr && column(start, v) < width_) {
          totals_[v].store(problem_.total.data, row_ * problem_.total.stride + column(start, v));
        }
      } else {
        totals_[v] = reinterpret_cast<const Total&>(x[v]);  // the same type, when nothing is added
      }
    }
  }

  const NormProblem& problem_;
  const Index row_;
  const int width_;
  Total totals_[kVectors];
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1024 / Config::kThreads)
    fusedops_norm(const __grid_constant__ NormProblem problem) {
  wait_for_previous_kernel();
  const Index index = Index(blockIdx.x) * (Config::kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const float width = problem.width;
  Row row(problem, index);

  float mean = 0.f;
  if constexpr (Config::kCentered) {
    row.each([&](const Total& values, int) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) mean += values[i];
    });
    mean = row_sum<0>({mean, 0.f}).x / width;
  }

  // The deviations' own mean is the first pass's rounding error. Taking it out keeps a constant row exactly zero, and
  // small noise around a large value accurate.
  float2 sums = {};
  row.each([&](const Total& values, int) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float deviation = values[i] - mean;
      if constexpr (Config::kCentered) sums.x += deviation;
      sums.y = fmaf(deviation, deviation, sums.y);
    }
  });
  sums = row_sum<1>(sums);
  const float drift = Config::kCentered ? sums.x / width : 0.f;
  const float variance = sums.y / width - drift * drift;
  const float scale = rsqrtf((variance < 0.f ? 0.f : variance) + problem.eps);

  row.each([&](const Total& values, int column) {
    float y[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) y[i] = (values[i] - mean - drift) * scale;
    if constexpr (Config::kWeight != Dtype::kNone) {
      const auto weight = Vector<Config::kWeight, kVector>::load(problem.weight.data, column);
#pragma unroll
      for (int i = 0; i < kVector; ++i) y[i] *= weight[i] + problem.weight_offset;
    }
    if constexpr (Config::kBias != Dtype::kNone) {
      const auto bias = Vector<Config::kBias, kVector>::load(problem.bias.data, column);
#pragma unroll
      for (int i = 0; i < kVector; ++i) y[i] += bias[i];
    }
    Vector<Config::kY, kVector>::round(y).store(problem.y.data, index * problem.y.stride + column);
  });
}

}  // namespace fusedops
