// Rotary embedding of q and k in one launch: the first blocks take q's rows, the next k's, and the last those of a v
// on its way to a cache. kRowThreads threads share a row, each turning kVector pairs at a time. A thread reads all that
// it writes, so `out` may be `in`.
#pragma once

#include "common/rotary.h"
#include "ptx/launch.cuh"
#include "ptx/math.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kVector = Config::kVector, kRowThreads = Config::kRowThreads;
constexpr int kBlockRows = Config::kThreads / kRowThreads;

// One row of one tensor. Only the scalar variant allows a stride between channels.
template <Dtype kType>
struct Channels {
  using Run = Vector<kType, kVector>;
  void* data;
  Index start, stride;

  FUSEDOPS_INLINE Channels(const Strided& tensor, const u32 (&at)[3])
      : data(tensor.data), start(tensor.offset(at[0], at[1], at[2])), stride(kVector == 1 ? tensor.strides[3] : 1) {}

  FUSEDOPS_INLINE Run load(int channel) const { return Run::load(data, start + channel * stride); }
  FUSEDOPS_INLINE void store(int channel, const float* values) const {
    Run::round(values).store(data, start + channel * stride);
  }
};

// The 2 * kVector channels of kVector pairs lie in two runs. These give each run's start, and a pair's places in them.
FUSEDOPS_INLINE int run_start(int run, int pair, int pairs) {
  return Config::kInterleaved ? 2 * pair + run * kVector : pair + run * pairs;
}
FUSEDOPS_INLINE constexpr int place(int i, int side) {
  return Config::kInterleaved ? 2 * i + side : i + side * kVector;
}

template <Dtype kType>
FUSEDOPS_INLINE void load_runs(float (&values)[2 * kVector], const Channels<kType>& row, int pair, int pairs) {
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const auto loaded = row.load(run_start(run, pair, pairs));
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[run * kVector + i] = loaded[i];
  }
}

FUSEDOPS_INLINE void load_table(float (&values)[2 * kVector], const Channels<Config::kTable>& row, int pair,
                                int pairs) {
  if constexpr (Config::kPerChannel) {
    load_runs(values, row, pair, pairs);
  } else {
    const auto loaded = row.load(pair);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[place(i, 0)] = values[place(i, 1)] = loaded[i];
  }
}

// The factor that brings a row's mean square to one. The row is then in L1 for the rotation.
FUSEDOPS_INLINE float normaliser(const RotaryProblem& problem, const Channels<Config::kIn>& in) {
  float squares = 0.f;
#pragma unroll 2
  for (int channel = threadIdx.x % kRowThreads * kVector; channel < problem.channels;
       channel += kRowThreads * kVector) {
    const auto loaded = in.load(channel);
#pragma unroll
    for (int i = 0; i < kVector; ++i) squares = fmaf(loaded[i], loaded[i], squares);
  }
  return rsqrtf(lane_sum<kRowThreads>(squares) / problem.channels + problem.eps);
}

template <Dtype kOut, Dtype kGain>
FUSEDOPS_INLINE void rotate(const RotaryProblem& problem, const RotaryOperand& operand, u32 block) {
  // Threads past the last row read it again, since the norm's sum needs whole warps.
  const u32 own_row = block * kBlockRows + threadIdx.x / kRowThreads, row = min(own_row, u32(operand.rows()) - 1);
  const u32 outer = row / operand.sizes[2];
  u32 at[3] = {outer / operand.sizes[1], outer % operand.sizes[1], row % operand.sizes[2]};
  const Channels<Config::kIn> in(operand.in, at);
  const Channels<Config::kTable> cos_row(operand.cos, at), sin_row(operand.sin, at);
  const float factor = kGain == Dtype::kNone ? 1.f : normaliser(problem, in);
  if (own_row != row) return;
  if (Config::kCaches && operand.cached) {
    const Index slot = problem.slots[at[2]];
    if (slot < 0 || slot >= problem.capacity) __trap();  // as PyTorch's own index_copy_ does
    at[2] = slot;
  }
  const Channels<kOut> out(operand.out, at);
  const int first = threadIdx.x % kRowThreads * kVector, step = kRowThreads * kVector;
  const auto normalise = [&](float* values, int channel) {
    if constexpr (kGain != Dtype::kNone) {
      const auto gain = Vector<kGain, kVector>::load(operand.gain.data, channel);
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = values[i] * factor * (gain[i] + problem.gain_offset);
    }
  };

#pragma unroll 1
  for (int pair = first; pair < operand.pairs; pair += step) {
    float x[2 * kVector], cos[2 * kVector], sin[2 * kVector], y[2 * kVector];
    load_runs(x, in, pair, operand.pairs);
    load_table(cos, cos_row, pair, operand.pairs);
    load_table(sin, sin_row, pair, operand.pairs);
#pragma unroll
    for (int run = 0; run < 2; ++run) normalise(x + run * kVector, run_start(run, pair, operand.pairs));
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const int a = place(i, 0), b = place(i, 1);
      y[a] = x[a] * cos[a] - x[b] * sin[a];
      y[b] = x[b] * cos[b] + x[a] * sin[b];
    }
#pragma unroll
    for (int run = 0; run < 2; ++run) out.store(run_start(run, pair, operand.pairs), y + run * kVector);
  }

  if (operand.in.data == operand.out.data) return;
#pragma unroll 1
  for (int channel = 2 * operand.pairs + first; channel < problem.channels; channel += step) {
    const auto loaded = in.load(channel);
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = loaded[i];
    normalise(values, channel);
    out.store(channel, values);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1024 / Config::kThreads)
    fusedops_rotary(const __grid_constant__ RotaryProblem problem) {
  wait_for_previous_kernel();
  const u32 query_blocks = ceil_div<u32>(problem.operands[0].rows(), kBlockRows);
  const u32 key_blocks = ceil_div<u32>(problem.operands[1].rows(), kBlockRows);
  if (blockIdx.x < query_blocks) {
    rotate<Config::kQueryOut, Config::kGain>(problem, problem.operands[0], blockIdx.x);
  } else if (!Config::kCaches || blockIdx.x < query_blocks + key_blocks) {
    rotate<Config::kKeyOut, Config::kGain>(problem, problem.operands[1], blockIdx.x - query_blocks);
  } else {
    rotate<Config::kKeyOut, Dtype::kNone>(problem, problem.operands[2], blockIdx.x - query_blocks - key_blocks);
  }
}

}  // namespace fusedops
