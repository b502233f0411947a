#include <cstdint>

#include "cuda/launch/launch.h"

namespace fusedops::cuda {

constexpr Kernel kPlan = {"attention/plan.cuh", "fusedops_attention_plan"};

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

}  // namespace fusedops::cuda
