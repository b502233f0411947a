// Add and LayerNorm or RMSNorm. kRowThreads threads share a row, and hold it in registers between the passes.
// A row too wide for that is read again for each pass (kResident is false).
#pragma once

#include "common/norm.h"
#include "norm/rows.cuh"
#include "ptx/bytes.cuh"
#include "ptx/launch.cuh"

namespace fusedops {

constexpr bool kAdds = Config::kResidual != Dtype::kNone;
using Total = Vector<Config::kTotal, kVector>;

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
    if (Config::kPrefetchRows > 0 && row_ + Config::kPrefetchRows < problem_.rows) {
      prefetch_row<Config::kX>(problem_.x, row_ + Config::kPrefetchRows, width_);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kAdds) {
        float sums[kVector];
#pragma unroll
        for (int i = 0; i < kVector; ++i) sums[i] = x[v][i];
        drop(problem_.dropout, sums, row_, column(start, v));
        if (column(start, v) < width_) apply_gate(problem_, sums, row_, column(start, v));
#pragma unroll
        for (int i = 0; i < kVector; ++i) sums[i] += residual[v][i];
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

// The gain and the bias come from memory, and are read only after the sums. With few rows nothing hides that wait.
template <class Prefetch>
FUSEDOPS_INLINE void prefetch_parameters(const NormProblem& problem, Prefetch prefetch) {
  constexpr int kFirstBlocks = 256, kSectorBytes = 32;
  const auto whole = [&](const Rows& vector, int element_bytes) {
#pragma unroll 1
    for (int byte = threadIdx.x * kSectorBytes; byte < problem.width * element_bytes;
         byte += Config::kThreads * kSectorBytes)
      prefetch(static_cast<const char*>(vector.data) + byte);
  };
  if (!Config::kResident || blockIdx.x >= kFirstBlocks) return;
  if constexpr (Config::kWeight != Dtype::kNone) whole(problem.weight, size_of(Config::kWeight));
  if constexpr (Config::kBias != Dtype::kNone) whole(problem.bias, size_of(Config::kBias));
}

FUSEDOPS_INLINE void rotate(const RowRotation& rotation, float (&y)[kVector], Index row, int column) {
  if constexpr (Config::kTable != Dtype::kNone) {
    using Entries = Vector<Config::kTable, ceil_div(kVector, 2)>;
    const Index own = rotation.sharing.row_for(row), pair = u32(column) / 2 % rotation.pairs;
    const auto cos = Entries::load(rotation.cos.data, own * rotation.cos.stride + pair);
    const auto sin = Entries::load(rotation.sin.data, own * rotation.sin.stride + pair);
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i) {
      const float a = y[2 * i], b = y[2 * i + 1];
      y[2 * i] = a * cos[i] - b * sin[i];
      y[2 * i + 1] = b * cos[i] + a * sin[i];
    }
  }
}

// The result is worked out twice: for the row's scale, and then to be stored.
template <class Normalise>
FUSEDOPS_INLINE void store_in_float8(const Float8Rows& rounded, Row& row, Index index, Normalise normalise) {
  const auto each_result = [&](auto visit) {
    row.each([&](const Total& values, int column) {
      float y[kVector];
      normalise(y, values, column);
      visit(Vector<Config::kY, kVector>::round(y), column);
    });
  };
  float largest[1] = {};
  each_result([&](const auto& y, int) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) largest[0] = fmaxf(largest[0], fabsf(y[i]));
  });
  reduce<kRowThreads, 2>(largest, [](float a, float b) { return fmaxf(a, b); });
  float scale = (largest[0] == 0.f && rounded.scaling.lifts_zero ? 1.f : largest[0]) / kLargestFloat8;
  if (rounded.scaling.rounds_scale) scale = to_float<Config::kY>(from_float<Config::kY>(scale));

  const float inverse = 1.f / scale;
  each_result([&](const auto& y, int column) {
    constexpr int kWords = ceil_div(kVector, 4);
    float quotients[4 * kWords] = {};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {  // one correction, so that a tie is rounded as a division would round it
      const float estimate = y[i] * inverse;
      quotients[i] = isinf(inverse) ? y[i] / scale : fmaf(fmaf(-estimate, scale, y[i]), inverse, estimate);
    }
    struct alignas(kVector) Bytes {
      unsigned char bytes[kVector];
    } packed;
    const u32 words[2] = {pack_float8(quotients), pack_float8(quotients + 4 * (kWords - 1))};
    memcpy(&packed, words, kVector);
    *reinterpret_cast<Bytes*>(static_cast<char*>(rounded.values.data) + index * rounded.values.stride + column) =
        packed;
    if (column == 0) rounded.scales[index] = scale;
  });
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1024 / Config::kThreads)
    fusedops_norm(const __grid_constant__ NormProblem problem) {
  prefetch_parameters(problem,
                      prefetch_to_l2);  // which needs no wait, since L2 also takes the previous kernel's writes
  wait_for_previous_kernel();
  prefetch_parameters(problem, prefetch_to_l1);
  // The last rows go first: the product before left them in L2, and the one after starts with the first.
  const Index index = Index(gridDim.x - 1 - blockIdx.x) * (Config::kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const float width = problem.width;
  Row row(problem, index);

  float mean = 0.f;
  if constexpr (Config::kCentered) {
    row.each([&](const Total& values, int) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) mean += values[i];
    });
    mean = row_sum<0>(mean) / width;
  }

  float sums[2] = {};
  row.each([&](const Total& values, int) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float deviation = values[i] - mean;
      if constexpr (Config::kCentered) sums[0] += deviation;
      sums[1] = fmaf(deviation, deviation, sums[1]);
    }
  });
  row_sums<1>(sums);
  const Spread spread(sums[0] / width, sums[1] / width, problem.eps);

  const auto normalise = [&](float (&y)[kVector], const Total& values, int column) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) y[i] = (values[i] - mean - spread.drift) * spread.scale;
    if constexpr (Config::kWeight != Dtype::kNone) {
      const auto weight = load_shared_row<Config::kWeight>(problem.weight, problem.of_weight, index, column);
#pragma unroll
      for (int i = 0; i < kVector; ++i) y[i] *= weight[i] + problem.weight_offset;
    }
    if constexpr (Config::kBias != Dtype::kNone) {
      const auto bias = load_shared_row<Config::kBias>(problem.bias, problem.of_bias, index, column);
#pragma unroll
      for (int i = 0; i < kVector; ++i) y[i] += bias[i];
    }
  };
  if constexpr (Config::kRounds) return store_in_float8(problem.rounded, row, index, normalise);
  row.each([&](const Total& values, int column) {
    float y[kVector];
    normalise(y, values, column);
    rotate(problem.rotation, y, index, column);
    Vector<Config::kY, kVector>::round(y).store(problem.y.data, index * problem.y.stride + column);
    if constexpr (Config::kYCopy != Dtype::kNone) {
      Vector<Config::kYCopy, kVector>::round(y).store(problem.y_copy.data, index * problem.y_copy.stride + column);
    }
  });
}

}  // namespace fusedops
