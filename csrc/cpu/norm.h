// Add and LayerNorm or RMSNorm. A row of up to kResidentWidth elements is read once; a wider one is read for each pass.
#pragma once

#include "common/norm.h"
#include "cpu/convert.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

constexpr int kResidentWidth = 16 * kPiece;

// Applies dropout to whole vectors of a row, from a column that is a multiple of eight.
inline void drop(const Dropout& dropout, float* destination, const float* source, Index row, int column, int count) {
  for (int i = 0; i < count; i += kLanes) {
    unsigned kept = dropout.kept_in_row(row, column + i);
    if (kLanes > Dropout::kDraws) kept |= dropout.kept_in_row(row, column + i + Dropout::kDraws) << Dropout::kDraws;
    store(destination + i, load(source + i) * kept_scales(kept, dropout.scale));
  }
}

class NormRow {
 public:
  explicit NormRow(const NormProblem& problem) : problem_(problem) {}

  // Turns to this row, and measures it.
  void start(Index row) {
    row_ = row;
    held_ = -1;
    const double width = problem_.width;
    mean_ = problem_.centered ? deviations(0.f).sum / width : 0.f;

    // The deviations' own mean is the rounding error of the mean. Taking it out keeps a constant row exactly zero, and
    // small noise around a large value accurate.
    const Sums sums = deviations(mean_);
    const double drift = problem_.centered ? sums.sum / width : 0.0, variance = sums.squares / width - drift * drift;
    drift_ = drift;
    scale_ = 1.0 / __builtin_sqrt((variance < 0.0 ? 0.0 : variance) + problem_.eps);
  }

  float scale() const { return scale_; }
  Floats normalised(Floats values) const { return (values - mean_ - drift_) * scale_; }

  void normalise(Index row) {
    start(row);
    each_piece([&](const float* values, int column, int count) {
      const float* weight = floats_of(buffers_[0], problem_.weight, problem_.of_weight.row_for(row), column, count);
      const float* bias = floats_of(buffers_[1], problem_.bias, problem_.of_bias.row_for(row), column, count);
      for (int i = 0; i < count; i += kLanes) {
        Floats y = normalised(load(values + i));
        if (weight) y *= load(weight + i) + problem_.weight_offset;
        if (bias) y += load(bias + i);
        store(buffers_[0] + i, y);
      }
      store_floats(problem_.y, row, column, buffers_[0], count);
      store_floats(problem_.y_copy, row, column, buffers_[0], count);
    });
  }

  // Calls visit(values, column, count) for each kPiece of the row's total.
  template <class Visit>
  FUSEDOPS_INLINE void each_piece(Visit visit) {
    for (int column = 0; column < problem_.width; column += kPiece) {
      const int count = lesser(kPiece, problem_.width - column);
      float* values = total_ + column % kResidentWidth;
      if (column > held_ || problem_.width > kResidentWidth) form_total(values, column, count);
      held_ = greater(held_, column);
      visit(values, column, count);
    }
  }

 private:
  struct Sums {
    double sum, squares;
  };

  Sums deviations(float mean) {
    Sums sums = {};
    each_piece([&](const float* values, int, int count) {
      constexpr int kChains = 4;
      Floats sum[kChains] = {}, squares[kChains] = {};
      const auto add = [&](int chain, Floats deviation) {
        sum[chain] += deviation;
        squares[chain] += deviation * deviation;
      };
      int i = 0;
      for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
        for (int chain = 0; chain < kChains; ++chain) add(chain, load(values + i + chain * kLanes) - mean);
      }
      for (; i < count; i += kLanes) add(0, lane_numbers() < count - i ? load(values + i) - mean : Floats{});
      sums.sum += sum_of((sum[0] + sum[1]) + (sum[2] + sum[3]));
      sums.squares += sum_of((squares[0] + squares[1]) + (squares[2] + squares[3]));
    });
    return sums;
  }

  void form_total(float* values, int column, int count) {
    const Rows& total = problem_.total;
    if (problem_.residual.dtype == Dtype::kNone) {
      return widen(values, problem_.x.data, problem_.x.dtype, row_ * problem_.x.stride + column, count);
    }
    const float* x = floats_of(buffers_[0], problem_.x, row_, column, count);
    if (problem_.dropout.is_on()) {
      drop(problem_.dropout, buffers_[0], x, row_, column, count);
      x = buffers_[0];
    }
    if (const float* gate = floats_of(buffers_[1], problem_.gate, problem_.of_gate.row_for(row_), column, count)) {
      for (int i = 0; i < count; i += kLanes) store(buffers_[0] + i, load(x + i) * load(gate + i));
      x = buffers_[0];
    }
    const float* residual = floats_of(buffers_[1], problem_.residual, row_, column, count);
    for (int i = 0; i < count; i += kLanes) store(values + i, load(x + i) + load(residual + i));
    if (total.data != nullptr) narrow(total.data, total.dtype, row_ * total.stride + column, values, count);
    if (total.dtype != Dtype::kFloat32) {
      narrow(buffers_[0], total.dtype, 0, values, count);
      widen(values, buffers_[0], total.dtype, 0, count);
    }
  }

  const NormProblem& problem_;
  Index row_ = 0;
  float mean_ = 0.f, drift_ = 0.f, scale_ = 1.f;
  int held_ = -1;  // the last piece formed so far
  alignas(Floats) float total_[kResidentWidth], buffers_[2][kPiece];
};

inline void norm(const NormProblem& problem, Index begin, Index end) {
  NormRow worker(problem);
  for (Index row = begin; row < end; ++row) worker.normalise(row);
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
