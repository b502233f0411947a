// What happens to q.k before the softmax, in prefill, decoding and the backward alike:
//
//   score = visible ? softcap * tanh(scale * q.k / softcap) + biases[0] + biases[1] - alibi * |distance| : -inf
//
// Kernels differ only in which query and key each of a lane's scores belongs to. Each says that through a `Layout`:
//
//   template <Dtype kType> void add_bias(problem, bias, scores) const;
//   void add_alibi(problem, scores) const;
//   void hide(problem, scores) const;      by the band and the plan
#pragma once

#include "launch_params.h"
#include "ptx/math.cuh"

namespace fusedops {

struct ScoreHook {
  // Whether `slopes` are written: the derivative of each score by its scaled product. If not, that is 1.
  static constexpr bool kHasSlopes = Config::kSoftcap;

  // Without Config::kScalesFirst there is no softcap, bias or ALiBi, and the softmax folds the scale into its
  // exponent.
  template <int kCount, class Layout>
  FUSEDOPS_INLINE static void apply(const AttentionProblem& problem, float (&scores)[kCount], const Layout& layout,
                                    float* slopes = nullptr) {
    if constexpr (Config::kScalesFirst) scale_and_cap(problem, scores);
#pragma unroll
    for (int i = 0; kHasSlopes && slopes != nullptr && i < kCount; ++i) {
      const float capped = scores[i] * (1.f / problem.softcap);
      slopes[i] = 1.f - capped * capped;
    }
    if constexpr (Config::kBias0 != Dtype::kNone)
      layout.template add_bias<Config::kBias0>(problem, problem.biases[0], scores);
    if constexpr (Config::kBias1 != Dtype::kNone)
      layout.template add_bias<Config::kBias1>(problem, problem.biases[1], scores);
    if constexpr (Config::kAlibi) layout.add_alibi(problem, scores);
    layout.hide(problem, scores);
  }

 private:
  template <int kCount>
  FUSEDOPS_INLINE static void scale_and_cap(const AttentionProblem& problem, float (&scores)[kCount]) {
    const float factor = Config::kSoftcap ? __fdividef(problem.scale, problem.softcap) : problem.scale;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] *= factor;
      if constexpr (Config::kSoftcap) {
        scores[i] = problem.softcap * (Config::kType == Dtype::kFloat32 ? tanhf(scores[i]) : fast_tanh(scores[i]));
      }
    }
  }
};

}  // namespace fusedops
