#pragma once

#include "common/dropout.h"
#include "common/mask_plan.h"
#include "common/types.h"

namespace fusedops {

constexpr int kMaxHeadDim = 256, kGpuHeadStep = 8;
constexpr double kMinSoftcap = 1e-20, kMaxSoftcap = 1e20;
constexpr int kMaxTokens = 1 << 29;  // so that a position plus two offsets fits an int

// The queries and keys of one sample, or of one packed sequence.
struct Sequence {
  int first_query, queries;
  int first_key, keys;
};

struct AttentionProblem {
  // [batch, heads, tokens, dim] with a dense last axis. Packed sequences share one sample, with a batch stride of zero.
  Strided q, k, v, out;
  int batch, heads, kv_heads, queries, keys, head_dim;

  // `batch + 1` offsets into the packed tokens, or null.
  const int* query_offsets;
  const int* key_offsets;
  int longest;  // the caller's bound on a packed sequence, which only chooses the tile

  // Packed rows that came from a padded batch of this length. The plan then has a matrix for each sequence, over its
  // packed rows, while the biases keep the padded shape and are read at each row's own position.
  int padded_length;
  const Index* positions;  // within its sample, for each packed row

  // Query i sees key j when band_low <= j - (i + keys - queries) <= band_high. This covers causal masks and windows.
  int band_low, band_high;
  MaskPlan plan;  // `bits` is null without a boolean mask

  // score = softcap * tanh(scale * q.k / softcap) + biases[0] + biases[1]; a softcap of zero is none.
  float scale, softcap;
  Strided biases[2];  // [batch, heads, queries, keys]

  // What a query that sees no key gives, as [batch, kv_heads, 1, dim] in fp32. Without it, zeros.
  Strided empty_rows;

  Dropout dropout;  // of the weights

  // For a backward pass, each query's log-sum-exp as [batch, heads, queries, 2] in fp32. It is held as two terms, the
  // largest score and the rest, since beside a mask's fill of -3e38 the rest would be rounded away.
  Strided log_sums;

  FUSEDOPS_INLINE constexpr bool trains() const { return dropout.is_on() || log_sums.dtype != Dtype::kNone; }

  FUSEDOPS_INLINE constexpr bool is_packed() const { return query_offsets != nullptr; }

  // A few new queries before a longer run of keys, as in a step of decoding.
  FUSEDOPS_INLINE constexpr bool decodes(int most_queries) const {
    return !is_packed() && !trains() && queries <= most_queries && queries < keys;
  }

  // Packed rows past the last offset form one more sequence, which has no keys.
  FUSEDOPS_INLINE constexpr int sequences() const { return batch + is_packed(); }

  // Offsets are clamped because the GPU cannot check them before it starts: bad ones must stay inside the tensors.
  FUSEDOPS_INLINE constexpr int first_query_of(int index) const { return clamped(query_offsets[index], 0, queries); }

  FUSEDOPS_INLINE constexpr Sequence whole() const { return {0, queries, 0, keys}; }

  FUSEDOPS_INLINE constexpr Sequence sequence(int index) const {
    if (!is_packed()) return whole();
    const int first_query = first_query_of(index);
    if (index == batch) return {first_query, queries - first_query, 0, 0};
    const int first_key = clamped(key_offsets[index], 0, keys);
    return {first_query, clamped(first_query_of(index + 1) - first_query, 0, padded_length), first_key,
            lesser(clamped(key_offsets[index + 1], first_key, keys) - first_key, padded_length)};
  }

  // For the biases, where `token` counts from a sequence's first row.
  FUSEDOPS_INLINE constexpr int position_of(const Sequence& s, int token) const {
    return is_packed() ? clamped<int>(positions[s.first_query + token], 0, padded_length - 1) : token;
  }

  // The band's ends for one query, inclusive. A query sees nothing when the first lies past the last.
  FUSEDOPS_INLINE constexpr int first_visible_key(const Sequence& s, int query) const {
    return greater(query + s.keys - s.queries + band_low, 0);
  }
  FUSEDOPS_INLINE constexpr int last_visible_key(const Sequence& s, int query) const {
    return lesser(query + s.keys - s.queries + band_high, s.keys - 1);
  }

  // Packed query tiles are numbered without a prefix sum: sequence i owns the slots from first_slot(i) up to
  // first_slot(i + 1), which are enough for it, and at most one of them is spare.
  FUSEDOPS_INLINE constexpr int first_slot(int index, int tile) const { return first_query_of(index) / tile + index; }
  FUSEDOPS_INLINE constexpr int packed_slots(int tile) const { return queries / tile + sequences(); }
};

struct AttentionGradients {
  AttentionProblem forward;  // with its `out` and `log_sums`
  Strided d_out, dq, dk, dv;
  Strided d_scores;  // if a bias needs its gradient: [batch, heads, queries, keys] in fp32, which starts as zeros
  bool reproducible;
};

}  // namespace fusedops
