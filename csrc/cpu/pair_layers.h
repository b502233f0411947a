// bf16 layers on AMX. A block of x's rows is read where it lies, and stays in L1 while a range of the weights, turned
// into panels, passes by. Each block of sums goes through the epilogue under the next one's products.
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

// A block of sums on its way through the epilogue, a few rows at a time.
template <Activation kActivation>
class PendingBlock {
 public:
  PanelRow sums[kPairBlock], up[kPairBlock];

  // The block's first row is row `start` of the result, and those before `skipped` are stored already.
  FUSEDOPS_INLINE void begin(const LinearProblem& part, Index start, int skipped, int column) {
    const EpilogueProblem& after = part.epilogue;
    y_ = {entry_of(after.y, start, column), after.y.stride};
    residual_ = {after.residual.data ? entry_of(after.residual, start, column) : nullptr, after.residual.stride};
    is_gated_ = part.is_gated();
    next_ = skipped;
    for (int v = 0; v < kPanelVectors; ++v)
      bias_[v] = after.bias.data ? read(after.bias, 0, column + v * kLanes) : Floats{};
  }

  __attribute__((target("avx512bf16"))) FUSEDOPS_INLINE void finish(int rows) {
    const Rows y = y_, residual = residual_;
    const int first = next_, end = next_ = lesser(first + rows, kPairBlock);
    for (int row = first; row < end; ++row) {
      PanelRow values;
      FUSEDOPS_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        values[v] = activate<kActivation>(sums[row][v] + bias_[v]);
        if (is_gated_) values[v] *= up[row][v];
        if (residual.data) values[v] += read(residual, row, v * kLanes);
      }
      _mm512_storeu_si512(entry_of(y, row, 0), __m512i(_mm512_cvtne2ps_pbh(values[1], values[0])));
    }
  }

 private:
  FUSEDOPS_INLINE static Floats read(const Rows& matrix, Index row, int column) {
    return load_as(entry_of(matrix, row, column), Dtype::kBFloat16, 0);
  }

  PanelRow bias_;
  Rows y_ = {}, residual_ = {};
  int next_ = kPairBlock;
  bool is_gated_ = false;
};

// Under one block's products: the last block's epilogue, and requests for this one's lines of y and for the weights
// that are turned next.
template <Activation kActivation>
struct UnderProducts {
  PendingBlock<kActivation>* pending;
  Rows y, weight;  // from the block's corner on; either may be absent
  int rows_a_step, row = 0, depth = 0;

  __attribute__((target("avx512bf16"))) FUSEDOPS_INLINE void operator()() {
    pending->finish(rows_a_step);
    for (const int end = lesser(row + rows_a_step, kPairBlock); y.data && row < end; ++row)
      __builtin_prefetch(entry_of(y, row, 0), 0, 2);
    for (int own = 0; weight.data && own < kPairBlock; ++own) __builtin_prefetch(entry_of(weight, own, depth), 0, 2);
    depth += kPairBlock;
  }
};

template <Activation kActivation>
__attribute__((target("avx512bf16"))) void multiply_item(const PairProduct& problem, Index item, PairRow* panels,
                                                         bool turns) {
  const LinearGroup& group = problem.group;
  const Index range = item / problem.chunks(), first_row = item % problem.chunks() * PairProduct::kChunkRows;
  const Index end_row = lesser(first_row + PairProduct::kChunkRows, problem.rows());
  const Index blocks = group.tiles(kPairBlock), ranges = problem.ranges();
  const int depth = group.parts[0].depth, rows_a_step = ceil_div(kPairBlock, depth / kPairBlock);
  PendingBlock<kActivation> pending;
  for (Index row = first_row; row < end_row; row += kPairBlock, turns = false) {
    const Index start = lesser(row, problem.rows() - kPairBlock);  // the last block starts early enough to be whole
    PairRow* panel = panels;
    for (int block = blocks * range / ranges, end = blocks * (range + 1) / ranges; block < end; ++block) {
      const LinearGroup::Tile tile = group.tile(block, kPairBlock);
      const LinearProblem& part = group.parts[tile.part];
      const PairMatrix x = {entry_of(part.x, start, 0), part.x.stride * Index(sizeof(short))};
      const bool has_next = turns && tile.column + kPairBlock < part.epilogue.columns;
      for (int is_up = 0; is_up <= part.is_gated(); ++is_up, panel += depth / 2) {
        const Rows &weight = is_up ? part.up_weight : part.weight, &y = part.epilogue.y;
        if (turns) turn_weights(panel, weight, tile.column, depth);
        UnderProducts<kActivation> meanwhile = {
            &pending,
            {is_up ? nullptr : entry_of(y, start, tile.column), y.stride},
            {has_next ? entry_of(weight, tile.column + kPairBlock, 0) : nullptr, weight.stride},
            rows_a_step};
        TilePairs::multiply<false, true>(is_up ? pending.up : pending.sums, x, kPairBlock, panel, depth, meanwhile);
      }
      pending.begin(part, start, row - start, tile.column);
    }
  }
  pending.finish(kPairBlock);
}

inline void pair_product(const PairProduct& problem, int worker, ScratchLine* scratch) {
  const TilePairs in_use;
  const Index items = problem.ranges() * problem.chunks();
  Index turned = -1;  // the range that the scratch holds
  for (int turn = 0; turn < problem.workers; ++turn) {
    const int owner = (worker + turn) % problem.workers;
    const Index first = items * owner / problem.workers, end = items * (owner + 1) / problem.workers;
    for (Index item; (item = first + __atomic_fetch_add(&problem.progress[owner].taken, 1, __ATOMIC_RELAXED)) < end;) {
      with_activation(problem.group.parts[0].epilogue.activation, [&](auto known) {
        multiply_item<known.kActivation>(problem, item, reinterpret_cast<PairRow*>(scratch),
                                         turned != item / problem.chunks());
      });
      turned = item / problem.chunks();
    }
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
