// One head of one sample or packed sequence, and where its tokens lie.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

// Room for a head's channels. Rows a power of two apart would evict one another.
constexpr int kHeadFloats = kMaxHeadDim + 16;

struct Head {
  Sequence sequence;
  int sample, head, kv_head;

  Place query(int index) const { return {sequence.first_query + index, head, sample}; }

  Place key(const AttentionProblem& problem, int index) const {
    return problem.is_paged() ? problem.pages.place(sample, kv_head, index)
                              : Place{sequence.first_key + index, kv_head, sample};
  }

  // The key that lines up with a query.
  int diagonal(int query) const { return query + sequence.keys - sequence.queries; }

  // The score that a row's softmax starts from. Packed rows past the last offset have none.
  float sink(const AttentionProblem& problem) const {
    return problem.sinks.dtype == Dtype::kNone || sample == problem.batch ? -kInfinity : entry_of(problem.sinks);
  }

  float entry_of(const Strided& by_head) const {
    float entry[kLanes];
    widen(entry, by_head.data, by_head.dtype, by_head.offset(sample, head), 1);
    return entry[0];
  }
};

// Relative to its own score.
inline float sink_weight(float sink) { return sink == -kInfinity ? 0.f : sink - sink + 1.f; }

inline float& float_at(const Strided& tensor, Place place) {
  return static_cast<float*>(tensor.data)[place.offset_in(tensor)];
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
