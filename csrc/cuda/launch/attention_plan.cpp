#include <cstdint>

#include "cuda/launch/launch.h"

namespace fusedops::cuda {

constexpr Kernel kPlan = {"attention/plan.cuh", "fusedops_attention_plan"};
constexpr Kernel kKeptRows = {"attention/kept_rows.cuh", "fusedops_attention_kept_rows"};

Variant plan_variant(const MaskPlanProblem& problem) {
  const Index* strides = problem.mask.strides;
  const Index odd =
      reinterpret_cast<uintptr_t>(problem.mask.data) | strides[0] | strides[1] | strides[2] | problem.keys;
  return {kPlan,
          MaskPlan::kBlockQueries * MaskPlan::kBlockWords,
          0,
          {{"kPacked", problem.offsets != nullptr}, {"kInPairs", !problem.offsets && strides[3] == 1 && odd % 2 == 0}}};
}

void plan_mask(const MaskPlanProblem& problem, const Stream& stream) {
  const MaskPlan& plan = problem.plan;
  stream.launch(plan_variant(problem), Index(plan.batch) * plan.heads * plan.query_blocks() * plan.key_blocks, problem,
                [&] {
                  MaskPlanProblem even = problem, odd = problem;
                  even.mask = {nullptr, {0, 0, 0, 1}};
                  even.keys = 2;
                  odd.keys = 1;
                  return std::vector{plan_variant(even), plan_variant(odd)};
                });
}

Variant kept_rows_variant() { return {kKeptRows, kWarpSize * kWarpSize, 0, {}}; }

void number_kept_rows(const KeptRowsProblem& problem, const Stream& stream) {
  const Variant variant = kept_rows_variant();
  stream.launch(variant, lesser(ceil_div(problem.tokens, variant.threads), stream.card().sms), problem);
}

}  // namespace fusedops::cuda
