// Which queries a piece of work covers, and which tiles of keys they can see. Whole warps call these together.
//
// With Config::kTransposed the host has swapped the problem's queries and keys, so "queries" here are the keys that the
// work owns, and "keys" the queries that it walks over. The plan alone is as it was.
#pragma once

#include "launch_params.h"
#include "ptx/math.cuh"

namespace fusedops {

struct WorkTile {
  Sequence sequence;
  int sample, head;
  int first_query;  // within the sequence

  FUSEDOPS_INLINE bool is_spare() const { return first_query >= sequence.queries; }
  FUSEDOPS_INLINE Place query_place() const {
    return {sequence.first_query + first_query, head, Config::kPacked ? 0 : sample};
  }
};

// The last packed sequence that starts at or before the slot. The lanes probe 32 evenly spaced candidates a round.
FUSEDOPS_INLINE int sequence_of_slot(const AttentionProblem& problem, int slot) {
  int low = 0;
  for (int count = problem.sequences(); count > 1;) {
    const int step = ceil_div(count, kWarpSize), probe = lane_index() * step;
    const bool started = probe < count && problem.first_slot(low + probe, Config::kTileQ) <= slot;
    const int skipped = (kWarpSize - 1 - __clz(__ballot_sync(kAllLanes, started) | 1)) * step;
    low += skipped;
    count = min(step, count - skipped);
  }
  return low;
}

FUSEDOPS_INLINE WorkTile work_tile(const AttentionParams& params, u32 index) {
  const AttentionProblem& problem = params.problem;
  const AttentionSchedule& schedule = params.schedule;
  const u32 group_size = schedule.group_streams * schedule.slots;
  const u32 first_stream = index / group_size * schedule.group_streams, within = index % group_size;
  const u32 streams = min(schedule.group_streams, schedule.streams - int(first_stream));
  // The last samples go first, since the product that made q, k and v left them in L2.
  const u32 stream = schedule.streams - 1 - (first_stream + within % streams);
  const int slot = Config::kTransposed ? within / streams : schedule.slots - 1 - within / streams;

  if constexpr (Config::kPacked) {
    const int found = sequence_of_slot(problem, slot);
    const Sequence sequence = problem.sequence(found);
    const int own_slot = slot - problem.first_slot(found, Config::kTileQ);
    return {sequence, found, int(stream), own_slot < 0 ? sequence.queries : own_slot * Config::kTileQ};
  } else {
    const u32 heads = problem.heads;
    return {problem.whole(), int(stream / heads), int(stream % heads), slot * Config::kTileQ};
  }
}

FUSEDOPS_INLINE int kv_head_of(const AttentionProblem& problem, int head) {
  return u32(head) / (u32(problem.heads) / u32(problem.kv_heads));
}

// A tile's first key, with flags in the low bits, so that it passes between warps as one word.
struct KeyTile {
  static constexpr int kNone = -1;
  static constexpr int kPlanHidesSome = 1, kLast = 2;
  int word;

  FUSEDOPS_INLINE bool exists() const { return word != kNone; }
  FUSEDOPS_INLINE int first_key() const { return word & ~(kPlanHidesSome | kLast); }
  FUSEDOPS_INLINE bool plan_hides_some() const { return Config::kPlanned && (word & kPlanHidesSome); }
  FUSEDOPS_INLINE bool is_last() const { return word & kLast; }
};

// Walks from the last key to the first, so a tile that overhangs the sequence's end always comes first.
class VisibleKeyTiles {
 public:
  // Transposed, a tile counts if any of `heads` from the work's on sees it.
  FUSEDOPS_INLINE VisibleKeyTiles(const AttentionProblem& problem, const WorkTile& work, int heads = 1)
      : heads_(heads) {
    const int last_query = min(work.first_query + Config::kTileQ, work.sequence.queries) - 1;
    const int first_key = problem.first_visible_key(work.sequence, work.first_query);
    const int last_key = problem.last_visible_key(work.sequence, last_query);
    lowest_ = first_key / Config::kTileK;
    unread_ = last_key < first_key ? -1 : last_key / Config::kTileK;
    if constexpr (Config::kPlanned) {
      const MaskPlan& plan = problem.plan;
      const Index matrix = plan.matrix_of(work.sample, work.head);
      if constexpr (Config::kTransposed) {
        blocks_ = plan.blocks_of(matrix, 0) + work.first_query / MaskPlan::kBlockKeys;
      } else {
        blocks_ = plan.blocks_of(matrix, work.first_query);
        last_block_row_ = plan.blocks_of(matrix, last_query) - blocks_;
      }
    }
  }

  FUSEDOPS_INLINE KeyTile next(const AttentionProblem& problem) {
    if constexpr (!Config::kPlanned) {
      return {unread_ < lowest_ ? KeyTile::kNone : unread_-- * Config::kTileK};
    } else {
      while (visible_ == 0) {
        if (unread_ < lowest_) return {KeyTile::kNone};
        read_plan(problem.plan);
      }
      const int lane = __ffs(visible_) - 1;
      visible_ &= visible_ - 1;
      return {(unread_ + kWarpSize - lane) * Config::kTileK | int(hidden_ >> lane & KeyTile::kPlanHidesSome)};
    }
  }

 private:
  // Classifies the next 32 tiles, one a lane.
  FUSEDOPS_INLINE void read_plan(const MaskPlan& plan) {
    const int tile = unread_ - lane_index();
    u32 flags = 0;
    if (tile >= lowest_ && Config::kTransposed) {
#pragma unroll 1
      for (int head = 0; head < min(heads_, plan.heads); ++head) {
#pragma unroll
        for (int query = 0; query < Config::kTileK; query += MaskPlan::kBlockQueries) {
          const int row = min((tile * Config::kTileK + query) / MaskPlan::kBlockQueries, plan.query_blocks() - 1);
          flags |= blocks_[(Index(head) * plan.query_blocks() + row) * plan.key_blocks];
        }
      }
    } else if (tile >= lowest_) {
#pragma unroll
      for (int row = 0; row < ceil_div(Config::kTileQ, MaskPlan::kBlockQueries); ++row) {
        flags |= blocks_[min(row * plan.key_blocks, last_block_row_) + tile * Config::kTileK / MaskPlan::kBlockKeys];
      }
    }
    visible_ = __ballot_sync(kAllLanes, flags & MaskPlan::kSomeVisible);
    hidden_ = __ballot_sync(kAllLanes, flags & MaskPlan::kSomeHidden);
    unread_ -= kWarpSize;
  }

  int heads_, lowest_, unread_;
  const MaskPlan::Flags* blocks_;
  int last_block_row_;
  u32 visible_ = 0, hidden_ = 0;
};

}  // namespace fusedops
