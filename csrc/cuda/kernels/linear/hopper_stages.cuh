// What the producer and the consumers of linear/hopper.cuh share: the tile's sizes, its steps and its shared memory.
#pragma once

#include "linear/depth_split.cuh"
#include "linear/tile_order.cuh"
#include "ptx/wgmma.cuh"
#include "tiles/pipeline.cuh"

namespace fusedops {

template <bool kTerms>
struct ParamsFor {
  using Type = HopperLinearParams;
};
template <>
struct ParamsFor<true> {
  using Type = HopperTermParams;
};
using Params = ParamsFor<Config::kTerms>::Type;

constexpr int kConsumers = 2;
constexpr int kWarpgroupWarps = kWarpgroupSize / kWarpSize, kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kCluster = Config::kCluster, kSplits = Config::kSplits, kClusterBlocks = kCluster * kSplits;
static_assert(kSplits == 1 || (kCluster == 1 && !Config::kTerms));
constexpr int kSharers = Config::kPingPong ? 1 : kConsumers;  // consumers on one tile
constexpr int kRowBlocks = Config::kTileM / kSharers / kWgmmaRows;
constexpr int kTileDepth = kBoxColumns;

// A gated tile holds the gate's columns and then the same columns of `up`, so each thread ends up with matching pairs.
constexpr int kOutputColumns = Config::kGated ? Config::kTileN / 2 : Config::kTileN;
constexpr int kWeightBoxes = Config::kTileN / Params::kWeightBoxRows;
constexpr int kWeightBoxBytes = Params::kWeightBoxRows * kBoxRowBytes;
constexpr int kSliceRows = Params::weight_slice_rows(Config::kTileN, kCluster);
constexpr int kSlices = Params::kWeightBoxRows / kSliceRows;

struct Stage {
  unsigned char x[Config::kTileM * kBoxRowBytes];
  unsigned char weights[kWeightBoxes * kWeightBoxBytes];
};

constexpr int kOutputBuffers = 2;
using OutputBuffers = unsigned char[kConsumerWarps][kOutputBuffers][Params::kOutputBoxRows * kBoxRowBytes];
constexpr int kBarrierBytes = 1024;
using Split = DepthSplit<kSplits, kSharers * kWarpgroupWarps, kRowBlocks, Config::kTileN>;
constexpr int kStages = (kHopperSharedBytes - sizeof(OutputBuffers) - Split::kBytes - kBarrierBytes) / sizeof(Stage);

struct Shared {
  Stage stages[kStages];
  OutputBuffers output;
  Split split;
  Pipeline<kStages> pipeline;
};
static_assert(sizeof(Shared) <= kHopperSharedBytes);

using TileOrder = BandOrder<kOutputColumns, kCluster, kSplits>;

template <class AnyParams>
FUSEDOPS_INLINE int term_steps(const AnyParams& params) {
  if constexpr (Config::kTerms) return params.steps;
  return 0;
}

FUSEDOPS_INLINE int depth_of(const Params& params) { return params.group.parts[0].depth / (Config::kFloat8 ? 2 : 1); }

FUSEDOPS_INLINE Split::Steps steps_of(const Params& params) {
  return Split::own_steps(ceil_div(depth_of(params), kTileDepth));
}

}  // namespace fusedops
