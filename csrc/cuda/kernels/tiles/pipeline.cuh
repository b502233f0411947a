// Synchronisation between the roles of a warp-specialised kernel.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/math.cuh"

namespace fusedops {

// A position in a ring of stages. The producer and each consumer keep their own.
template <int kStages>
struct Cursor {
  u32 count = 0;  // modulo two laps

  FUSEDOPS_INLINE u32 stage() const { return count % kStages; }
  FUSEDOPS_INLINE u32 lap() const { return count / kStages; }
  FUSEDOPS_INLINE void advance() { count = count + 1 == 2 * kStages ? 0 : count + 1; }
  FUSEDOPS_INLINE void skip(u32 steps) { count = (count + steps) % (2 * kStages); }
};

// The stages are filled in order, by one thread's copies or by whole warps, and whole warps read them.
template <int kStages>
class Pipeline {
 public:
  FUSEDOPS_INLINE void init(int readers, int writers = 1) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(writers);
      empty_[stage].init(readers);
    }
  }

  FUSEDOPS_INLINE void wait_until_empty(Cursor<kStages> at) { empty_[at.stage()].wait(at.lap() ^ 1); }

  // Publishes what the producer has written, and returns the barrier on which `bytes` of copies must complete.
  FUSEDOPS_INLINE Barrier& expect(Cursor<kStages> at, int bytes) {
    full_[at.stage()].arrive_expecting(bytes);
    return full_[at.stage()];
  }

  // That barrier again, for copies that start later.
  FUSEDOPS_INLINE Barrier& full(Cursor<kStages> at) { return full_[at.stage()]; }

  // For a warp that has written its share, which wgmma will read.
  FUSEDOPS_INLINE void publish(Cursor<kStages> at) {
    fence_async_reads();
    __syncwarp();
    if (lane_index() == 0) full_[at.stage()].arrive();
  }

  FUSEDOPS_INLINE void wait_until_full(Cursor<kStages> at) { full_[at.stage()].wait(at.lap()); }

  // In a cluster every block's producer writes into this stage, so each of them is told.
  template <int kBlocks = 1>
  FUSEDOPS_INLINE void release(Cursor<kStages> at) {
    if constexpr (kBlocks == 1) {
      if (lane_index() == 0) empty_[at.stage()].arrive();
    } else {
      if (lane_index() < kBlocks) empty_[at.stage()].arrive_in_block(lane_index());
    }
  }

  // For a stage that every lane reads with loads of its own. Its readers are then counted in threads, not in warps.
  FUSEDOPS_INLINE void release_by_lane(Cursor<kStages> at) { empty_[at.stage()].arrive(); }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// Reads what the producer wrote beside a stage. Lane 0 reads for the warp, since it is the one that releases the stage.
template <class Notice>
FUSEDOPS_INLINE Notice read_notice(const Notice& shared) {
  constexpr int kWords = sizeof(Notice) / sizeof(int);
  int words[kWords] = {};
  if (lane_index() == 0) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const volatile int*>(&shared)[i];
  }
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = uniform(words[i]);
  Notice notice;
  memcpy(&notice, words, sizeof(Notice));
  return notice;
}

// Consumer warpgroups take turns at the tensor cores, so that one's arithmetic runs under another's products.
template <int kConsumers>
class Turns {
 public:
  static constexpr int kFirstFreeBarrier = 1 + kConsumers;

  FUSEDOPS_INLINE explicit Turns(int consumer) : consumer_(consumer) {
    if (consumer == kConsumers - 1) pass();
  }

  FUSEDOPS_INLINE void take() {
    if constexpr (kConsumers > 1) named_sync(1 + consumer_, 2 * kWarpgroupSize);
  }

  FUSEDOPS_INLINE void pass() {
    if constexpr (kConsumers > 1) named_arrive(consumer_ == kConsumers - 1 ? 1 : 2 + consumer_, 2 * kWarpgroupSize);
  }

 private:
  int consumer_;
};

}  // namespace fusedops
