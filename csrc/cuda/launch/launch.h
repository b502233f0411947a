// The host side of each kernel: which variant serves a problem, and its launch. Problems are not empty.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "common/append.h"
#include "common/attention.h"
#include "common/kept_rows.h"
#include "common/linear.h"
#include "common/loss.h"
#include "common/norm.h"
#include "common/rotary.h"
#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

// Null if the card runs attention in this type, else what it lacks.
const char* attention_obstacle(Dtype dtype, const Card& card);

// q, k and v must be aligned to 16 bytes. `workspace` allocates words on the device, if the launch wants any.
using Workspace = std::function<void*(Index words)>;
Variant attention_variant(const AttentionProblem& problem, const Card& card);
Variant counter_variant();
std::vector<Variant> attention_relatives(AttentionProblem problem, const Card& card);
void attention(const AttentionProblem& problem, const Stream& stream, const Workspace& workspace);

// Whether the card's shared memory has room for heads of these sizes. Only fp32's largest can fail.
bool attention_backward_fits(Dtype dtype, int head_dim, int value_dim, const Card& card);
std::vector<Variant> attention_backward_variants(const AttentionGradients& gradients, const Card& card);
void attention_backward(const AttentionGradients& gradients, const Stream& stream, const Workspace& workspace);

// The kernels for a few queries, which `attention` turns to by itself.
bool suits_decode(const AttentionProblem& problem);
Variant decode_variant(const AttentionProblem& problem);
Variant merge_variant(const AttentionProblem& problem);
void decode(const AttentionProblem& problem, const Stream& stream, const Workspace& workspace);

Variant append_variant(const AppendProblem& problem);
void append(const AppendProblem& problem, const Stream& stream);

Variant plan_variant(const MaskPlanProblem& problem);
void plan_mask(const MaskPlanProblem& problem, const Stream& stream);

Variant kept_rows_variant();
void number_kept_rows(const KeptRowsProblem& problem, const Stream& stream);

Variant norm_variant(const NormProblem& problem, const Card& card);
bool norm_can_rotate(const NormProblem&);
void norm(const NormProblem& problem, const Stream& stream);

// A backward with ColumnSums chooses their workers, and takes their partials from the workspace.
Variant norm_backward_variant(const NormGradients& problem);
void norm_backward(NormGradients problem, const Stream& stream, const Workspace& workspace);

Variant activation_backward_variant(const ActivationGradients& problem);
void activation_backward(ActivationGradients problem, const Stream& stream, const Workspace& workspace);

Variant column_sums_variant();

// Logits that are overwritten have rows padded to whole 16 bytes.
Variant loss_variant(const LossProblem& problem);
void loss(const LossProblem& problem, const Stream& stream);

Variant rotary_variant(const RotaryProblem& problem);
void rotary(const RotaryProblem& problem, const Stream& stream);

constexpr int kShortDepth = 768;  // on Hopper our GEMM beats the library's up to here, even with no epilogue
constexpr std::array<int, 2> kRotatedHeadDims = {64, 128};  // that its epilogue can rotate

// Whether one of our GEMMs takes the group. If not, the library makes each product and `epilogue` follows it.
bool takes_linear(const LinearGroup& group, const Card& card);
Variant linear_variant(const LinearGroup& group, const Card& card);
bool try_linear(const LinearGroup& group, const Stream& stream);

Variant epilogue_variant(const EpilogueProblem& problem);
void epilogue(const EpilogueProblem& problem, const Stream& stream);

Variant widen_variant(const WideningProblem& problem);
void widen(const WideningProblem& problem, const Stream& stream);

Variant low_rank_variant(const LowRankProblem& problem);
void low_rank(const LowRankProblem& problem, const Stream& stream);

struct CatalogEntry {
  Variant variant;
  bool hot;  // common models spend their time here, so it must not spill
};

// Variants that between them use every kernel, tile and feature that the card can be given.
std::vector<CatalogEntry> catalog(const Card& card);

}  // namespace fusedops::cuda
