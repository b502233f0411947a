// The last step in making a query's delta.
#pragma once

#include "attention/schedule.cuh"

namespace fusedops {

// Hands out . d_out to the caller, and gives what the scores' gradients are centred on. The log-sum-exp's derivative by
// a score is that score's weight, so its gradient only shifts the centre.
FUSEDOPS_INLINE float settle_delta(const BackwardParams& params, const WorkTile& work, int query, float delta,
                                   bool is_empty) {
  if (query >= work.sequence.queries) return 0.f;
  const Place place = {work.sequence.first_query + query, work.head, work.sample};
  if (is_empty) delta = 0.f;
  if (params.deltas.data != nullptr) static_cast<float*>(params.deltas.data)[place.offset_in(params.deltas)] = delta;
  if (is_empty || params.d_lse.data == nullptr) return delta;
  return delta - static_cast<const float*>(params.d_lse.data)[place.offset_in(params.d_lse)];
}

}  // namespace fusedops
