// The host side of each kernel: which variant serves a problem, and its launch. Problems are not empty.
#pragma once

#include <functional>
#include <vector>

#include "common/attention.h"
#include "common/linear.h"
#include "common/norm.h"
#include "common/rotary.h"
#include "cuda/runtime/stream.h"

namespace fusedops::cuda {

// Null if the card runs attention in this type, else what it lacks.
const char* attention_obstacle(Dtype dtype, const Card& card);

// q, k and v must be aligned to 16 bytes. `new_counter` allocates an int on the device, if the launch wants one.
Variant attention_variant(const AttentionProblem& problem, const Card& card);
void attention(const AttentionProblem& problem, const Stream& stream, const std::function<int*()>& new_counter);

Variant plan_variant(const MaskPlanProblem& problem);
void plan_mask(const MaskPlanProblem& problem, const Stream& stream);

Variant norm_variant(const NormProblem& problem, const Card& card);
void norm(const NormProblem& problem, const Stream& stream);

Variant rotary_variant(const RotaryProblem& problem);
void rotary(const RotaryProblem& problem, const Stream& stream);

// Whether our GEMM takes the problem. If not, the library makes the product and `epilogue` follows it.
bool takes_linear(const LinearProblem& problem, const Card& card);
Variant linear_variant(const LinearProblem& problem, const Card& card);
void linear(const LinearProblem& problem, const Stream& stream);

Variant epilogue_variant(const EpilogueProblem& problem);
void epilogue(const EpilogueProblem& problem, const Stream& stream);

struct CatalogEntry {
  Variant variant;
  bool hot;  // common models spend their time here, so it must not spill
};

// Variants that between them use every kernel, tile and feature that the card can be given.
std::vector<CatalogEntry> catalog(const Card& card);

}  // namespace fusedops::cuda
