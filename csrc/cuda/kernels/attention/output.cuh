// Stores a fragment whose rows are tokens and whose columns are a head's channels.
#pragma once

#include "attention/schedule.cuh"
#include "tiles/fragment.cuh"
#include "tiles/swizzled.cuh"
#include "tiles/vector.cuh"

namespace fusedops {

using Output = Fragment<Config::kValueDim>;

// One of a lane's two rows, as far as the tensor reaches. The fragment starts at the channel `first`.
template <int kCount>
FUSEDOPS_INLINE void store_row(const Strided& tensor, const WorkTile& work, int query, int head_dim, int half,
                               const float (&values)[kCount], int first = 0) {
  constexpr Dtype kType = Config::kType;
  auto* row = static_cast<Element<kType>*>(tensor.data) +
              tensor.offset(work.sample, work.head, work.sequence.first_query + query) + first;
  const int columns = query < work.sequence.queries ? head_dim - first : 0;
  if constexpr (kType == Dtype::kFloat32) {
#pragma unroll
    for (int i = 2 * half; i < kCount; i += 4) {
      const int column = 2 * lane_in_quad() + column_of(i);
      if (column < columns) Vector<kType, 2>::round(values + i).store(row, column);
    }
  } else {
#pragma unroll
    for (int i = 2 * half; i < kCount; i += 4 * kQuad) {
      u32 words[kQuad];
#pragma unroll
      for (int j = 0; j < kQuad; ++j) words[j] = pack<kType>(values[i + 4 * j], values[i + 4 * j + 1]);
      const uint4 adjacent = transpose_in_quad(words);
      const int column = column_of(i) + 8 * lane_in_quad();
      if (column < columns) *reinterpret_cast<uint4*>(row + column) = adjacent;
    }
  }
}

// All 16 rows from `first_query` on.
template <int kCount>
FUSEDOPS_INLINE void store_rows(const Strided& tensor, const WorkTile& work, int first_query, int head_dim,
                                const float (&values)[kCount], int first = 0) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    store_row(tensor, work, first_query + lane_row() + 8 * half, head_dim, half, values, first);
  }
}

template <int kCount>
FUSEDOPS_INLINE void store_scaled(const Strided& tensor, const WorkTile& work, int first_query, int head_dim,
                                  float (&values)[kCount], float factor, int first = 0) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factor;
  store_rows(tensor, work, first_query, head_dim, values, first);
}

// A warp's own patch of shared memory, through which `store_staged` passes its rows.
using Staging = SwizzledTile<kFragmentRows, Config::kValueDim % kBoxColumns == 0 ? kBoxRowBytes : kBoxRowBytes / 2>;

// `store_rows` for 16-bit types from Hopper on, where stmatrix regroups the values in far fewer instructions.
FUSEDOPS_INLINE void store_staged(const Strided& tensor, const WorkTile& work, int first_query, int head_dim,
                                  const Output& values, Staging staging) {
  constexpr int kChunkColumns = kChunkBytes / 2, kRowsAtOnce = kWarpSize / Staging::kChunks;
  const int row = lane_index() / Staging::kChunks, chunk = lane_index() % Staging::kChunks;
  const int rows = work.sequence.queries - first_query - row, columns = head_dim - chunk * kChunkColumns;
  auto* target = static_cast<Element<Config::kType>*>(tensor.data) + chunk * kChunkColumns +
                 tensor.offset(work.sample, work.head, work.sequence.first_query + first_query + row);
  u32 packed[Config::kValueDim / 4];
  pack_fragment<Config::kType>(packed, values);
#pragma unroll
  for (int first = 0; first < Config::kValueDim; first += Staging::kChunks * kChunkColumns) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Staging::kChunks; i += 2) {
      store_matrices(staging.address(lane_index() % kFragmentRows, lane_index() / kFragmentRows, 0, i),
                     packed + first / 4 + 2 * i);
    }
    __syncwarp();
#pragma unroll
    for (int down = 0; down < kFragmentRows; down += kRowsAtOnce) {
      const uint4 run = load_shared_run(staging.address(row + down, chunk));
      if (down < rows && first < columns) *reinterpret_cast<uint4*>(target + down * tensor.strides[2] + first) = run;
    }
  }
}

}  // namespace fusedops
