// One operand's tile of a grouped product on mma.sync: how it is filled, and how the tensor cores' fragments are read.
#pragma once

#include "experts/work.cuh"
#include "tiles/fragment.cuh"
#include "tiles/swizzled.cuh"

namespace fusedops {

constexpr int kRun = kChunkBytes / sizeof(Scalar);
constexpr int kStepDepth = 2 * kRun;  // of one instruction

// Where a run of elements starts, and how many exist from there on.
struct Source {
  const Scalar* data;
  int available;
};

// It has `kSize` rows or columns of the result. Its own rows run along the depth, or if `kByDepth` across it.
template <int kSize, bool kByDepth>
struct OperandTile {
  static constexpr int kRows = kByDepth ? Config::kTileK : kSize;
  using Tile = SwizzledTile<kRows, (kByDepth ? kSize : Config::kTileK) * sizeof(Scalar)>;
  static constexpr int kBytes = Tile::kBytes;
  static constexpr int kRowsAtOnce = Config::kThreads / Tile::kChunks, kOwnRows = kRows / kRowsAtOnce;
  static_assert(kRows % kRowsAtOnce == 0);

  Tile tile;

  // The runs that this thread copies.
  FUSEDOPS_INLINE static int own_row(int i) { return threadIdx.x / Tile::kChunks + i * kRowsAtOnce; }
  FUSEDOPS_INLINE static int own_column() { return threadIdx.x % Tile::kChunks * kRun; }

  // What does not exist becomes zeros.
  template <class SourceOf>
  FUSEDOPS_INLINE void fill(SourceOf source_of) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const Source source = source_of(i);
      const u32 address = tile.address(own_row(i), own_column() / kRun);
      if constexpr (Config::kAligned) {
        copy_or_zero(address, source.data, source.available > 0);
      } else {
        alignas(uint4) Scalar run[kRun];
#pragma unroll
        for (int j = 0; j < kRun; ++j) run[j] = j < source.available ? source.data[j] : 0;
        store_shared(address, *reinterpret_cast<const uint4*>(run));
      }
    }
  }

  // 16 rows or columns by one instruction's depth, as four matrices in the order of an A operand. Matrices 0 and 2 are
  // the B operand of the first eight columns.
  FUSEDOPS_INLINE void load(u32 (&fragment)[4], int first, int depth) const {
    if constexpr (!kByDepth) {
      load_matrices(fragment, tile.address(first + lane_index() % 16, depth / kRun + lane_index() / 16));
    } else if constexpr (Config::kType != Dtype::kFloat32) {
      load_matrices<true>(fragment, tile.address(depth + lane_index() / 16 * 8 + lane_index() % 8,
                                                 first / kRun + lane_index() / 8 % 2));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = first + i % 2 * 8 + lane_row();
        const u32 run = tile.address(depth + i / 2 * kRun + lane_in_quad(), column / kRun);
        fragment[i] = __float_as_uint(load_shared(run + column % kRun * sizeof(float)));
      }
    }
  }
};

}  // namespace fusedops
