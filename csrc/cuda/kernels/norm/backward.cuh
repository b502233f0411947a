// The backward of add + norm. With n the normalised row and g = dy * gain:
//
//   d_total += scale * (g - mean(g) - n * mean(g * n))      d_weight = sum(dy * n)      d_bias = sum(dy)
//
// RMSNorm has no mean(g). A worker is the threads of one row, and keeps its columns' sums in registers from row to row.
// If the row is too wide for that (kResident is false), it is read for each pass, and the sums stay in memory.
#pragma once

#include "common/norm.h"
#include "norm/rows.cuh"
#include "ptx/launch.cuh"

namespace fusedops {

using Sums = Vector<Dtype::kFloat32, kVector>;

class Worker {
 public:
  FUSEDOPS_INLINE Worker(const NormGradients& problem, int index) : problem_(problem), index_(index) {
    if constexpr (!Config::kResident) store_sums();
  }

  // A row past the last has no columns, and still takes part in the block's barriers.
  FUSEDOPS_INLINE void take(Index row) {
    row_ = row;
    width_ = row < problem_.rows ? problem_.sums.columns : 0;
    if constexpr (Config::kResident) {
      load(0);
      prefetch(row + problem_.sums.workers);
    }
    const float share = 1.f / problem_.sums.columns;

    float mean = 0.f;
    if constexpr (Config::kCentered) {
      each([&](int v, int) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) mean += total_[v][i];
      });
      mean = row_sum<0>(mean) / problem_.sums.columns;
    } else if constexpr (kRowThreads > kWarpSize) {
      __syncthreads();  // the other slot is free again
    }

    // The squares and the products with g, and then the plain sums of the deviations and of g.
    float sums[4] = {};
    each([&](int v, int column) {
      float g[kVector];
      gained(g, v, column);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float deviation = total_[v][i] - mean;
        sums[0] = fmaf(deviation, deviation, sums[0]);
        sums[1] = fmaf(deviation, g[i], sums[1]);
        if constexpr (Config::kCentered) sums[2] += deviation, sums[3] += g[i];
      }
    });
    row_sums<1>(reinterpret_cast<float (&)[Config::kCentered ? 4 : 2]>(sums));
    const Spread spread(sums[2] * share, sums[0] * share, problem_.eps);
    const float mean_g = sums[3] * share, mean_gn = (sums[1] * share - spread.drift * mean_g) * spread.scale;

    each([&](int v, int column) {
      float g[kVector], terms[ColumnSums::kMaxSums][kVector];
      gained(g, v, column);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float n = (total_[v][i] - mean - spread.drift) * spread.scale;
        g[i] = (g[i] - mean_g - n * mean_gn) * spread.scale;
        if constexpr (Config::kDTotal != Dtype::kNone) g[i] += d_total_[v][i];
        terms[0][i] = dy(v, i) * n;
        terms[1][i] = dy(v, i);
      }
      add_to_sums(terms, v, column);
      store<Config::kDResidual>(problem_.d_residual, g, column);
      drop(problem_.dropout, g, row_, column);
      apply_gate(problem_, g, row_, column);
      store<Config::kDx>(problem_.dx, g, column);
    });
  }

  FUSEDOPS_INLINE void store_sums() const {
    for (int start = 0; start < problem_.sums.columns; start += kSpan) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (column(start, v) >= problem_.sums.columns) continue;
        if (Config::kWeightGradient) sums_[0][v].store(problem_.sums.partial(0, index_), column(start, v));
        if (Config::kBiasGradient) sums_[1][v].store(problem_.sums.partial(1, index_), column(start, v));
      }
    }
  }

 private:
  template <Dtype kType>
  FUSEDOPS_INLINE void load(Vector<kType, kVector>& run, const Rows& rows, int column) const {
    if (kType != Dtype::kNone && column < width_) run = run.load(rows.data, row_ * rows.stride + column);
  }

  FUSEDOPS_INLINE void load(int start) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      load(total_[v], problem_.total, column(start, v));
      load(dy_[v], problem_.dy, column(start, v));
      load(dy_copy_[v], problem_.dy_copy, column(start, v));
      load(d_total_[v], problem_.d_total, column(start, v));
    }
  }

  FUSEDOPS_INLINE void prefetch(Index row) const {
    if (row >= problem_.rows) return;
    prefetch_row<Config::kTotal>(problem_.total, row, width_);
    prefetch_row<Config::kDy>(problem_.dy, row, width_);
    if constexpr (Config::kDyCopy != Dtype::kNone) prefetch_row<Config::kDyCopy>(problem_.dy_copy, row, width_);
    if constexpr (Config::kDTotal != Dtype::kNone) prefetch_row<Config::kDTotal>(problem_.d_total, row, width_);
  }

  template <Dtype kType>
  FUSEDOPS_INLINE void store(const Rows& rows, const float* values, int column) const {
    if constexpr (kType != Dtype::kNone)
      Vector<kType, kVector>::round(values).store(rows.data, row_ * rows.stride + column);
  }

  // Calls visit(v, column) for each of this thread's runs.
  template <class Visit>
  FUSEDOPS_INLINE void each(Visit visit) {
    for (int start = 0; start < (Config::kResident ? 1 : width_); start += kSpan) {
      if constexpr (!Config::kResident) load(start);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (column(start, v) < width_) visit(v, column(start, v));
      }
    }
  }

  FUSEDOPS_INLINE float dy(int v, int i) const {
    return Config::kDyCopy == Dtype::kNone ? dy_[v][i] : dy_[v][i] + dy_copy_[v][i];
  }

  FUSEDOPS_INLINE void gained(float (&g)[kVector], int v, int column) const {
    Vector<Config::kWeight, kVector> weight;
    if constexpr (Config::kWeight != Dtype::kNone)
      weight = load_shared_row<Config::kWeight>(problem_.weight, problem_.of_weight, row_, column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      g[i] = Config::kWeight == Dtype::kNone ? dy(v, i) : dy(v, i) * (weight[i] + problem_.weight_offset);
    }
  }

  FUSEDOPS_INLINE void add_to_sums(float (&terms)[ColumnSums::kMaxSums][kVector], int v, int column) {
#pragma unroll
    for (int sum = 0; sum < ColumnSums::kMaxSums; ++sum) {
      if (!(sum == 0 ? Config::kWeightGradient : Config::kBiasGradient)) continue;
      Sums& own =
          Config::kResident ? sums_[sum][v] : *reinterpret_cast<Sums*>(problem_.sums.partial(sum, index_) + column);
#pragma unroll
      for (int i = 0; i < kVector; ++i) own.units[i] += terms[sum][i];
    }
  }

  const NormGradients& problem_;
  const int index_;
  Index row_;
  int width_;
  Vector<Config::kTotal, kVector> total_[kVectors];
  Vector<Config::kDy, kVector> dy_[kVectors];
  Vector<Config::kDyCopy, kVector> dy_copy_[kVectors];
  Vector<Config::kDTotal, kVector> d_total_[kVectors];
  Sums sums_[ColumnSums::kMaxSums][kVectors] = {};
};

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentThreads / Config::kThreads)
    fusedops_norm_backward(const __grid_constant__ NormGradients problem) {
  wait_for_previous_kernel();
  const int first = blockIdx.x * (Config::kThreads / kRowThreads), own = threadIdx.x / kRowThreads;
  Worker worker(problem, first + own);
  for (Index row = first; row < problem.rows; row += problem.sums.workers) worker.take(row + own);
  if constexpr (Config::kResident) worker.store_sums();
}

}  // namespace fusedops
