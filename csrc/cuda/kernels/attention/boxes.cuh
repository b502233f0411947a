// What Hopper's forward and backward kernels share. A tile of tokens lies in shared memory as TMA's boxes, one for each
// 64 channels.
#pragma once

#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace fusedops {

constexpr int kBoxes = ceil_div(Config::kHeadDim, kBoxColumns), kValueBoxes = ceil_div(Config::kValueDim, kBoxColumns);

// What the producer tells the consumers about their next piece of work.
struct Assignment {
  enum Kind : int { kAttend, kNoKeys, kStop } kind;
  WorkTile work;
};

FUSEDOPS_INLINE int claim_work(int* counter) { return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0); }

// Calls feed(work) for each piece that falls to this block. The producer is ahead of the consumers as it is, so a claim
// that came any earlier would only leave some blocks with more of the last pieces.
template <class Feed, class Claim>
FUSEDOPS_INLINE void take_work(const AttentionParams& params, Feed feed, Claim claim) {
  const AttentionSchedule& schedule = params.schedule;
  for (u32 index = blockIdx.x; index < schedule.streams * schedule.slots;) {
    const WorkTile work = work_tile(params, index);
    if (!work.is_spare()) feed(work);
    index = (schedule.counter != nullptr ? claim(schedule.counter) : index) + gridDim.x;
  }
}

template <int kBoxBytes, int kCount = kBoxes>
FUSEDOPS_INLINE void load_boxes(void* tile, const TensorMap& map, Barrier& done, Place place) {
#pragma unroll
  for (int box = 0; box < kCount; ++box) {
    tma_load(shared_address(tile) + box * kBoxBytes, map, done, box * kBoxColumns, place.token, place.head,
             place.sample);
  }
}

// A packed tile can overhang into the next sequence. Those rows get a weight of zero, but zero times NaN is NaN.
// Every warpgroup clears the same rows before its own product, so none has to wait for another.
template <int kBoxBytes, int kCount>
FUSEDOPS_INLINE void clear_rows(void* boxes, int first_row) {
  constexpr int kStoreBytes = sizeof(uint4);
  const int first = first_row * kBoxRowBytes + threadIdx.x % kWarpgroupSize * kStoreBytes;
  for (int offset = first; offset < kBoxBytes; offset += kWarpgroupSize * kStoreBytes) {
#pragma unroll
    for (int box = 0; box < kCount; ++box) store_shared(shared_address(boxes) + box * kBoxBytes + offset, {});
  }
}

// scores = rows . columns^T, for two tiles at these addresses.
template <int kRowBoxBytes, int kColumnBoxBytes, int kChannels = Config::kHeadDim>
FUSEDOPS_INLINE void start_over_channels(Scores& scores, u32 rows, u32 columns) {
  const Descriptor a(rows), b(columns);
  wgmma_begin();
#pragma unroll
  for (int dim = 0; dim < kChannels; dim += kWgmmaDepth) {
    const int box = dim / kBoxColumns, within = dim % kBoxColumns * size_of(Config::kType);
    wgmma<Config::kType, false>(scores, a.at(box * kRowBoxBytes + within), b.at(box * kColumnBoxBytes + within),
                                dim > 0);
  }
  wgmma_commit();
}

// output += weights . tile
template <int kCount>
FUSEDOPS_INLINE void start_over_tokens(float (&output)[kCount], Weights& weights, u32 tile) {
  const Descriptor b(tile, Config::kTileK * kBoxRowBytes);
  pin(output);
  pin(weights);
  wgmma_begin();
#pragma unroll
  for (int token = 0; token < Config::kTileK; token += kWgmmaDepth) {
    wgmma<Config::kType, true>(output, weights + token / 4, b.at(token * kBoxRowBytes), true);
  }
  wgmma_commit();
}

}  // namespace fusedops
