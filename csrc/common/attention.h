#pragma once

#include "common/dropout.h"
#include "common/mask_plan.h"
#include "common/pages.h"

namespace fusedops {

constexpr int kMaxHeadDim = 512, kGpuHeadStep = 8;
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
  int batch, heads, kv_heads, queries, keys;
  int head_dim, value_dim;  // of q and k, and of v and out

  // `batch + 1` offsets into the packed tokens, or null.
  const int* query_offsets;
  const int* key_offsets;
  int longest;          // the caller's bound on a packed sequence, which only chooses the tile
  int longest_queries;  // and on its queries

  // If not null, only the first so many of each packed sequence's keys count. A transposed problem has queries'
  // instead.
  const int *used_keys, *used_queries;
  Pages pages;  // these need `used_keys`. There are then no key offsets, and `keys` is only an estimate.

  // Packed rows that came from a padded batch of this length. The plan then has a matrix for each sequence, over its
  // packed rows, while the biases keep the padded shape and are read at each row's own position.
  int padded_length;
  const Index* positions;  // within its sample, for each packed row

  // Query i sees key j when band_low <= j - (i + keys - queries) <= band_high. This covers causal masks and windows.
  int band_low, band_high;
  MaskPlan plan;  // `bits` is null without a boolean mask

  // score = softcap * tanh(scale * q.k / softcap) + biases[0] + biases[1] - alibi * |j - (i + keys - queries)|
  // A softcap of zero is none.
  float scale, softcap;
  Strided biases[2];  // [batch, heads, queries, keys]
  Strided alibi;      // [batch, heads, 1, 1] in fp32
  Strided sinks;      // [1, heads, 1, 1]: one more score in each row, whose value is zero

  // What a query that sees no key gives, as [batch, kv_heads, 1, dim] in fp32. Without it, zeros.
  Strided empty_rows;

  Dropout dropout;  // of the weights

  // For a backward pass, each query's log-sum-exp as [batch, heads, queries, 2] in fp32. It is held as two terms, the
  // largest score and the rest, since beside a mask's fill of -3e38 the rest would be rounded away.
  Strided log_sums;
  Strided lse;  // for the caller, their sum as [batch, heads, queries, 1]

  FUSEDOPS_INLINE constexpr bool trains() const { return dropout.is_on() || log_sums.dtype != Dtype::kNone; }

  FUSEDOPS_INLINE constexpr bool is_packed() const { return query_offsets != nullptr; }
  FUSEDOPS_INLINE constexpr bool is_paged() const { return pages.table != nullptr; }
  FUSEDOPS_INLINE constexpr int widest_dim() const { return greater(head_dim, value_dim); }

  // A few new queries before a longer run of keys, as in a step of decoding.
  FUSEDOPS_INLINE constexpr bool decodes(int most_queries) const {
    if (trains()) return false;
    if (is_packed()) return used_keys != nullptr && batch > 0 && longest_queries > 0 && longest_queries <= most_queries;
    return queries <= most_queries && queries < keys;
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
    int own_queries = clamped(first_query_of(index + 1) - first_query, 0, padded_length);
    if (used_queries != nullptr) own_queries = clamped(used_queries[index], 0, own_queries);
    if (is_paged()) return {first_query, own_queries, 0, clamped(used_keys[index], 0, pages.capacity())};
    const int first_key = clamped(key_offsets[index], 0, keys);
    int own_keys = lesser(clamped(key_offsets[index + 1], first_key, keys) - first_key, padded_length);
    if (used_keys != nullptr) own_keys = clamped(used_keys[index], 0, own_keys);
    return {first_query, own_queries, first_key, own_keys};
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

  // Either may be absent. They are [batch, heads, queries, 1] in fp32.
  Strided d_lse;
  Strided deltas;  // gets each query's out . d_out, from which the sinks' gradient follows
};

}  // namespace fusedops
