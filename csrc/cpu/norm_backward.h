// The backward of add + norm. The formulas are in csrc/cuda/kernels/norm/backward.cuh.
#pragma once

#include "cpu/norm.h"
#include "cpu/sums.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

class NormGradientRow {
 public:
  explicit NormGradientRow(const NormGradients& problem)
      : problem_(problem),
        forward_(
            {problem.total, {}, {}, {}, {}, {}, problem.rows, problem.sums.columns, problem.eps, problem.centered}),
        total_(forward_) {}

  void take(Index row, Index worker) {
    total_.start(row);
    double sum_g = 0.0, sum_gn = 0.0;
    total_.each_piece([&](const float* total, int column, int count) {
      gain(row, column, count);
      Floats g = {}, gn = {};
      for (int i = 0; i < count; i += kLanes) {
        g += load(g_ + i);
        gn += lane_numbers() < count - i ? load(g_ + i) * total_.normalised(load(total + i)) : Floats{};
      }
      sum_g += sum_of(g);
      sum_gn += sum_of(gn);
    });
    const float mean_g = problem_.centered ? sum_g / forward_.width : 0.f, mean_gn = sum_gn / forward_.width;

    total_.each_piece([&](const float* total, int column, int count) {
      const float* dy = gain(row, column, count);
      const float* d_total = floats_of(buffers_[1], problem_.d_total, row, column, count);
      for (int i = 0; i < count; i += kLanes) {
        const Floats n = total_.normalised(load(total + i)),
                     own = (load(g_ + i) - mean_g - n * mean_gn) * total_.scale();
        store(g_ + i, d_total ? own + load(d_total + i) : own);
        store(buffers_[1] + i, load(dy + i) * n);
      }
      add_to_partial(problem_.sums, 0, worker, column, buffers_[1], count);
      add_to_partial(problem_.sums, 1, worker, column, dy, count);
      store_floats(problem_.d_residual, row, column, g_, count);
      if (problem_.dropout.is_on()) drop(problem_.dropout, g_, g_, row, column, count);
      if (const float* gate = floats_of(buffers_[1], problem_.gate, problem_.of_gate.row_for(row), column, count)) {
        for (int i = 0; i < count; i += kLanes) store(g_ + i, load(g_ + i) * load(gate + i));
      }
      store_floats(problem_.dx, row, column, g_, count);
    });
  }

 private:
  // Sets g to dy times the gain, and returns dy.
  const float* gain(Index row, int column, int count) {
    const float* dy = floats_of(buffers_[0], problem_.dy, row, column, count);
    if (const float* more = floats_of(buffers_[1], problem_.dy_copy, row, column, count)) {
      for (int i = 0; i < count; i += kLanes) store(buffers_[0] + i, load(dy + i) + load(more + i));
      dy = buffers_[0];
    }
    const float* weight = floats_of(buffers_[1], problem_.weight, problem_.of_weight.row_for(row), column, count);
    for (int i = 0; i < count; i += kLanes) {
      store(g_ + i, weight ? load(dy + i) * (load(weight + i) + problem_.weight_offset) : load(dy + i));
    }
    return dy;
  }

  const NormGradients& problem_;
  const NormProblem forward_;
  NormRow total_;
  alignas(Floats) float g_[kPiece], buffers_[2][kPiece];
};

inline void norm_backward(const NormGradients& problem, Index begin, Index end) {
  NormGradientRow rows(problem);
  for (Index worker = begin; worker < end; ++worker) {
    for (Index row = worker; row < problem.rows; row += problem.sums.workers) rows.take(row, worker);
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
