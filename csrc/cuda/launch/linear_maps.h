// The tensor maps of Hopper's linear kernels.
#pragma once

#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

// A map counts in 16 bits, whatever the type. So a box has kBoxRowBytes in each row.
inline TensorMap map_matrix(const Stream& stream, const Rows& matrix, Index rows, Index columns, int box_rows) {
  const auto halves = [&](Index elements) { return elements * size_of(matrix.dtype) / 2; };
  return stream.tensor_map(matrix.data, halves(columns), {{rows, halves(matrix.stride)}}, box_rows);
}

// `weight` is the part's own, or its `up_weight`.
inline TensorMap map_weight(const Stream& stream, const LinearProblem& part, const Rows& weight, int box_rows) {
  return part.weight_transposed ? map_matrix(stream, weight, part.depth, part.epilogue.columns, box_rows)
                                : map_matrix(stream, weight, part.epilogue.columns, part.depth, box_rows);
}

}  // namespace fusedops::cuda
