// bf16 layers on AMX. x is read where it lies. The weights of one block of columns are turned into a panel, which
// serves many rows, and each block of sums goes through the epilogue while it is in L1.
#pragma once

#include "cpu/activation.h"
#include "cpu/convert.h"
#include "cpu/pair_products.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

FUSEDOPS_INLINE short* entry_of(const Rows& matrix, Index row, int column) {
  return static_cast<short*>(matrix.data) + row * matrix.stride + column;
}

inline void turn_weights(PairRow* panel, const Rows& weight, int column, int depth) {
  for (int first = 0; first < depth; first += kPairBlock) {
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats square[kLanes];
      FUSEDOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = _mm512_loadu_ps(entry_of(weight, column + v * kLanes + i, first));
      transpose(square);
      FUSEDOPS_UNROLL
      for (int i = 0; i < kLanes; ++i) panel[first / 2 + i][v] = Words(square[i]);
    }
  }
}

// Asks for one of `shares` parts of a block of columns' weights.
FUSEDOPS_INLINE void prefetch_weights(const Rows& weight, int column, int depth, int share, int shares) {
  for (int own = share * kPairBlock / shares; own < (share + 1) * kPairBlock / shares; ++own) {
    for (int first = 0; first < depth; first += kPairBlock)
      __builtin_prefetch(entry_of(weight, column + own, first), 0, 2);
  }
}

template <Activation kActivation>
__attribute__((target("avx512bf16"))) void finish_block(const LinearProblem& part, const PanelRow* sums,
                                                        const PanelRow* up, Index first_row, int rows, int column) {
  const EpilogueProblem after = part.epilogue;
  const bool is_gated = part.is_gated();
  const auto read = [&](const Rows& matrix, Index row, int v) {
    return load_as(entry_of(matrix, row, column), Dtype::kBFloat16, v * kLanes);
  };
  PanelRow bias = {};
  for (int v = 0; v < kPanelVectors && after.bias.data; ++v) bias[v] = read(after.bias, 0, v);
  for (int row = 0; row < rows; ++row) {
    PanelRow y;
    FUSEDOPS_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      y[v] = activate<kActivation>(sums[row][v] + bias[v]);
      if (is_gated) y[v] *= up[row][v];
      if (after.residual.data) y[v] += read(after.residual, first_row + row, v);
    }
    _mm512_storeu_si512(entry_of(after.y, first_row + row, column), __m512i(_mm512_cvtne2ps_pbh(y[1], y[0])));
  }
}

inline void multiply_columns(const LinearProblem& part, int column, Index first_row, Index end, PairRow* panel) {
  const int depth = part.depth, blocks = ceil_div<Index>(end - first_row, kPairBlock);
  PairRow* up_panel = panel + depth / 2;
  turn_weights(panel, part.weight, column, depth);
  if (part.is_gated()) turn_weights(up_panel, part.up_weight, column, depth);
  for (int block = 0; block < blocks; ++block) {
    // The last block starts early enough to be whole.
    const Index row = first_row + block * kPairBlock, start = lesser(row, end - kPairBlock);
    const PairMatrix x = {entry_of(part.x, start, 0), part.x.stride * Index(sizeof(short))};
    PanelRow sums[kPairBlock], up[kPairBlock];
    for (int i = 0; i < kPairBlock; ++i) __builtin_prefetch(entry_of(part.epilogue.y, start + i, column), 1, 2);
    TilePairs::multiply(sums, x, kPairBlock, panel, depth);
    prefetch_weights(part.weight, column + kPairBlock, depth, block, blocks);
    if (part.is_gated()) {
      TilePairs::multiply(up, x, kPairBlock, up_panel, depth);
      prefetch_weights(part.up_weight, column + kPairBlock, depth, block, blocks);
    }
    const int done = row - start;
    with_activation(part.epilogue.activation, [&](auto known) {
      finish_block<known.kActivation>(part, sums + done, up + done, row, kPairBlock - done, column);
    });
  }
}

inline void pair_product(const PairProduct& problem, Index begin, Index end, ScratchLine* scratch) {
  const TilePairs in_use;
  const LinearGroup& group = problem.group;
  const Index across = group.tiles(kPairBlock), block_rows = problem.block_rows();
  for (Index item = begin; item < end; ++item) {
    const auto [part, column] = group.tile(item % across, kPairBlock);
    const Index row = item / across * block_rows;
    multiply_columns(group.parts[part], column, row, lesser(row + block_rows, group.parts[0].epilogue.rows),
                     reinterpret_cast<PairRow*>(scratch));
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
