// A tile of decoding's rows, and the merging of results over parts of their keys.
#pragma once

#include "ptx/launch.cuh"
#include "ptx/math.cuh"

namespace fusedops {

constexpr int kTileRows = DecodeParams::kTileRows;

// The rows of a K and V head run through its group's query heads, and through the queries within each.
struct RowTile {
  int sample, kv_head, first_row;
  Sequence sequence;

  // Packed, this reads memory that the previous kernel may write.
  FUSEDOPS_INLINE RowTile(const DecodeParams& params, u32 index)
      : sample(index / params.row_tiles / params.problem.kv_heads),
        kv_head(index / params.row_tiles % params.problem.kv_heads),
        first_row(index % params.row_tiles * kTileRows),
        sequence(Config::kPacked ? params.problem.sequence(sample) : params.problem.whole()) {}

  FUSEDOPS_INLINE int count(const AttentionProblem& problem) const {
    return min(kTileRows,
               problem.heads / problem.kv_heads * min(sequence.queries, DecodeParams::kMaxQueries) - first_row);
  }
  FUSEDOPS_INLINE int head(const AttentionProblem& problem, int row) const {
    return kv_head * (problem.heads / problem.kv_heads) + (first_row + row) / sequence.queries;
  }
  FUSEDOPS_INLINE int query(int row) const { return (first_row + row) % sequence.queries; }
};

// One channel of a row's result over some keys. `output` and `sum` are weighted relative to the largest score.
// In memory a row holds its channels' outputs, then `largest` and `sum`.
struct Partial {
  float output, largest, sum;

  FUSEDOPS_INLINE static int row_words(const AttentionProblem& problem) { return problem.value_dim + 2; }

  // From `count` rows that lie `apart` rows apart.
  FUSEDOPS_INLINE static Partial merge(const AttentionProblem& problem, const float* rows, int count, int row,
                                       int channel, int apart = kTileRows) {
    const int step = apart * row_words(problem);
    const float* first = rows + row * row_words(problem);
    Partial total = {0.f, negative_infinity(), 0.f};
    constexpr int kAtOnce = 8;  // loaded together
    for (int start = 0; start < count; start += kAtOnce) {
      Partial parts[kAtOnce];
      float largest = total.largest;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* part = first + (start + i) * step;
        parts[i] = start + i < count ? Partial{part[channel], part[problem.value_dim], part[problem.value_dim + 1]}
                                     : Partial{0.f, negative_infinity(), 0.f};
        largest = fmaxf(largest, parts[i].largest);
      }
      const float base = largest == negative_infinity() ? 0.f : largest;
      const auto shrink = [base](const Partial& part) { return fast_exp2((part.largest - base) * kLog2E); };
      total = {total.output * shrink(total), largest, total.sum * shrink(total)};
#pragma unroll
      for (const Partial& part : parts) {
        total.output = fmaf(part.output, shrink(part), total.output);
        total.sum = fmaf(part.sum, shrink(part), total.sum);
      }
    }
    return total;
  }

  FUSEDOPS_INLINE void keep(const AttentionProblem& problem, float* tile, int row, int channel) const {
    float* own = tile + row * row_words(problem);
    own[channel] = output;
    if (channel == 0) {
      own[problem.value_dim] = largest;
      own[problem.value_dim + 1] = sum;
    }
  }

  FUSEDOPS_INLINE void finish(const AttentionProblem& problem, const RowTile& tile, int row, int channel) const {
    const float* empty = static_cast<const float*>(problem.empty_rows.data);
    const float y = sum != 0.f ? output / sum
                    : empty    ? empty[problem.empty_rows.offset(tile.sample, tile.kv_head) + channel]
                               : 0.f;
    const Place place = {tile.sequence.first_query + tile.query(row), tile.head(problem, row), tile.sample};
    static_cast<Element<Config::kType>*>(problem.out.data)[place.offset_in(problem.out) + channel] =
        from_float<Config::kType>(y);
    if (channel == 0 && problem.lse.data != nullptr)
      static_cast<float*>(problem.lse.data)[place.offset_in(problem.lse)] = largest + logf(sum);
  }
};

}  // namespace fusedops
