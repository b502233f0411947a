// Compiled once for each instruction set, with FUSEDOPS_ISA as its namespace. Nothing included here may use a template
// or inline function of the standard library: the linker would merge its copies across instruction sets.
#include "cpu/kernels.h"

#include "cpu/append.h"
#include "cpu/attention.h"
#include "cpu/attention_backward.h"
#include "cpu/decode.h"
#include "cpu/epilogue.h"
#include "cpu/experts.h"
#include "cpu/long_product.h"
#include "cpu/loss.h"
#include "cpu/mask_plan.h"
#include "cpu/norm.h"
#include "cpu/norm_backward.h"
#include "cpu/quantised.h"
#include "cpu/rotary.h"
#include "cpu/short_product.h"

#if defined(__AVX512F__) && FUSEDOPS_HAS_PAIRS
#include "cpu/attention_pairs.h"
#include "cpu/pair_layers.h"
#endif

#define FUSEDOPS_QUOTE(word) #word
#define FUSEDOPS_NAME(macro) FUSEDOPS_QUOTE(macro)

namespace fusedops::cpu::FUSEDOPS_ISA {

extern const Kernels kKernels;
const Kernels kKernels = {FUSEDOPS_NAME(FUSEDOPS_ISA),
                          attention<QueryPanel>,
                          decode,
                          append,
                          plan_mask,
                          byte_product,
                          short_product,
                          long_product,
                          norm,
                          rotary,
                          epilogue,
                          widen_bytes,
                          round_rows,
                          loss,
                          scatter_gated,
                          gate_backward,
                          expert_sum,
                          choose,
                          attention_backward,
                          norm_backward,
                          activation_backward,
                          column_sums};

#if defined(__AVX512F__) && FUSEDOPS_HAS_PAIRS
void attention_on_vector_pairs(const AttentionProblem& problem, Index begin, Index end) {
  attention_in_pairs<VectorPairs>(problem, begin, end);
}

void attention_on_tiles(const AttentionProblem& problem, Index begin, Index end) {
  attention_in_pairs<TilePairs>(problem, begin, end);
}

void product_on_tiles(const PairProduct& problem, int worker, ScratchLine* scratch) {
  pair_product(problem, worker, scratch);
}
#endif

}  // namespace fusedops::cpu::FUSEDOPS_ISA
