// An 8-bit matrix times its scales, for a product that cannot read it as it is. A thread makes one run of a row.
#pragma once

#include "common/quantised.h"
#include "linear/scales.cuh"
#include "ptx/bytes.cuh"
#include "ptx/launch.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

constexpr int kVector = Config::kVector;

extern "C" __global__ void __launch_bounds__(Config::kThreads)
    fusedops_linear_widen(const __grid_constant__ WideningProblem problem) {
  wait_for_previous_kernel();
  const Index index = Index(blockIdx.x) * Config::kThreads + threadIdx.x;
  const Index row = index / (problem.width / kVector), column = index * kVector - row * problem.width;
  if (row >= problem.rows) return;

  const auto* source = static_cast<const unsigned char*>(problem.source.data) + row * problem.source.stride + column;
  const uint2 bytes = kVector == 1 ? uint2{*source, 0} : *reinterpret_cast<const uint2*>(source);
  const float scale = ArrivingScale(problem.scale, row).value(problem.scale);
  float values[kVector + 1];
#pragma unroll
  for (int i = 0; i < kVector; i += 2) {
    const u32 pair = widen_pair<Dtype::kFloat16, Config::kStored>(i < 4 ? bytes.x : bytes.y, i % 4);
    values[i] = unpack<Dtype::kFloat16>(pair).x * scale;
    values[i + 1] = unpack<Dtype::kFloat16>(pair).y * scale;
  }
  Vector<Config::kType, kVector>::round(values).store(problem.y.data, row * problem.y.stride + column);
}

}  // namespace fusedops
