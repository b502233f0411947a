// A shared-memory tile for ldmatrix, filled by the block's own threads.
#pragma once

#include "ptx/shared.cuh"

namespace fusedops {

constexpr int kChunkBytes = 16;

// Each row's 16-byte chunks are permuted so that the same chunk of 8 adjacent rows covers all 32 banks.
template <int kRows, int kRowBytes>
struct SwizzledTile {
  static constexpr int kBytes = kRows * kRowBytes;
  static constexpr int kChunks = kRowBytes / kChunkBytes;
  static constexpr int kPeriod = kChunks % 8 == 0 ? 8 : 4;  // chunks are permuted within runs of this many
  static_assert(kChunks % kPeriod == 0);

  u32 base;

  FUSEDOPS_INLINE u32 address(int row, int chunk) const {
    return base + row * kRowBytes + (chunk ^ (row * kPeriod / 8 % kPeriod)) * kChunkBytes;
  }

  // address(row + more_rows, chunk + more_chunks), for constant steps: a multiple of 8 rows, and chunks whose bits do
  // not meet those of `chunk`. Split this way, most of the step folds into the instruction's offset.
  FUSEDOPS_INLINE u32 address(int row, int chunk, int more_rows, int more_chunks) const {
    const int within = more_chunks % kPeriod;
    return address(row, chunk ^ within) + more_rows * kRowBytes + (more_chunks - within) * kChunkBytes;
  }

  // Starts copying `rows` rows of `row_bytes` each. The rest of the tile becomes zeros.
  template <int kThreads>
  FUSEDOPS_INLINE void fill(const char* source, Index stride_bytes, int rows, int row_bytes) const {
    constexpr int kRowsAtOnce = kThreads / kPeriod;
    source += int(threadIdx.x / kPeriod) * stride_bytes;
    const auto next_row = [&](int) {
      const char* row = source;
      source += kRowsAtOnce * stride_bytes;
      return row;
    };
    gather<kThreads>(next_row, rows, row_bytes);
  }

  // The same for rows that lie anywhere. Each thread asks `source_of` for its own rows, in order.
  template <int kThreads, class Source>
  FUSEDOPS_INLINE void gather(Source source_of, int rows, int row_bytes) const {
    constexpr int kRowsAtOnce = kThreads / kPeriod;
    static_assert(kRows % kRowsAtOnce == 0 || kRows < kRowsAtOnce);
    const int row = threadIdx.x / kPeriod, chunk = threadIdx.x % kPeriod;
    if (kRows < kRowsAtOnce && row >= kRows) return;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce) {
      const char* source = source_of(row + down) + chunk * kChunkBytes;
#pragma unroll
      for (int across = 0; across < kChunks; across += kPeriod) {
        const bool valid = down < rows - row && across * kChunkBytes < row_bytes - chunk * kChunkBytes;
        copy_or_zero(address(row + down % 8, chunk, down - down % 8, across), source + across * kChunkBytes, valid);
      }
    }
  }
};

}  // namespace fusedops
