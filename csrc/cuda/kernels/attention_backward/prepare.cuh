// Before attention's backward: the QueryTerms of one slot, and zeros for its dq sums. `own` holds out and d_out.
#pragma once

#include "attention_backward/delta.cuh"
#include "ptx/launch.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kRowLanes = 8;
constexpr int kRowsAtOnce = Config::kThreads / kRowLanes;
constexpr int kRun = sizeof(uint4) / size_of(Config::kType);

FUSEDOPS_INLINE float delta_of(const BackwardParams& params, const WorkTile& work, int query) {
  const int channels = query < work.sequence.queries ? params.common.problem.value_dim : 0;
  float sum = 0.f;
#pragma unroll
  for (int start = 0; start < Config::kValueDim; start += kRowLanes * kRun) {
    const int channel = start + threadIdx.x % kRowLanes * kRun;
    Vector<Config::kType, kRun> runs[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Index row = params.own[i].offset(work.sample, work.head, work.sequence.first_query + query);
      if (channel < channels) runs[i] = runs[i].load(params.own[i].data, row + channel);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) sum = fmaf(runs[0][i], runs[1][i], sum);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_attention_backward_prepare(const __grid_constant__ BackwardParams params) {
  wait_for_previous_kernel();
  const AttentionProblem& problem = params.common.problem;
  const QueryTerms& terms = params.terms;
  if (blockIdx.x == 0 && threadIdx.x == 0 && params.common.schedule.counter) *params.common.schedule.counter = 0;
  const WorkTile work = work_tile(params.common, blockIdx.x);
  if (work.is_spare()) return;
  const int slot = terms.first_slot(Config::kPacked, problem.heads, work.sample, work.head, work.sequence.first_query);
  const Index first = Index(slot) * Config::kTileQ + work.first_query;

  // Each row's lanes take several rows, and then one lane finishes each.
  constexpr int kRows = Config::kTileQ / kRowsAtOnce;
  const int first_row = threadIdx.x / kRowLanes * kRows, own = threadIdx.x % kRowLanes;
  float shares[kRows], delta = 0.f;
#pragma unroll
  for (int i = 0; i < kRows; ++i) shares[i] = delta_of(params, work, work.first_query + first_row + i);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float sum = lane_sum<kRowLanes>(shares[i]);
    if (i == own) delta = sum;
  }

  if (own < kRows) {
    const int query = work.first_query + first_row + own;
    const Index offset = problem.log_sums.offset(work.sample, work.head, work.sequence.first_query + query);
    float2 log_sum = {0.f, negative_infinity()};
    if (query < work.sequence.queries) log_sum = static_cast<const float2*>(problem.log_sums.data)[offset / 2];
    const bool empty = log_sum.y == negative_infinity();  // an infinite exponent makes its weights zero
    const float exponent = (Config::kScalesFirst ? log_sum.y : log_sum.x + log_sum.y) * kLog2E;
    float* fields = terms.fields + first + first_row + own;
    fields[QueryTerms::kExponent * terms.queries()] = empty ? -negative_infinity() : exponent;
    constexpr bool kIsCorrectedLater = Config::kType == Dtype::kFloat32;  // see ampere.cuh
    fields[QueryTerms::kDelta * terms.queries()] = !kIsCorrectedLater ? settle_delta(params, work, query, delta, empty)
                                                   : empty            ? 0.f
                                                                      : delta;
    if (Config::kScalesFirst) fields[QueryTerms::kLargest * terms.queries()] = empty ? 0.f : log_sum.x;
  }

  if (terms.dq_sums == nullptr) return;
  float4* sums = reinterpret_cast<float4*>(terms.dq_sums + first * Config::kHeadDim);
#pragma unroll
  for (int i = 0; i < Config::kTileQ * Config::kHeadDim / 4; i += Config::kThreads) sums[i + threadIdx.x] = {};
}

}  // namespace fusedops
