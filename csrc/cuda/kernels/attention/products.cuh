// Attention's two products on mma.sync, for the kBlocks groups of 16 queries that one warp owns.
#pragma once

#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "tiles/split.cuh"
#include "tiles/swizzled.cuh"

namespace fusedops {

constexpr int kWarps = Config::kThreads / kWarpSize;
constexpr int kBlocks = Config::kTileQ / kWarps / kFragmentRows;
constexpr int kChunkChannels = kChunkBytes / size_of(Config::kType);

template <int kTokens, int kChannels>
using TokenTile = SwizzledTile<kTokens, kChannels * size_of(Config::kType)>;

// Starts copying one head's tokens from `first` on, of which `count` exist.
template <class Tile>
FUSEDOPS_INLINE void stream_in(Tile tile, const Strided& tensor, Place place, int count, int head_dim) {
  constexpr int kSize = size_of(Config::kType);
  const char* source = static_cast<const char*>(tensor.data) + place.offset_in(tensor) * kSize;
  tile.template fill<Config::kThreads>(source, tensor.strides[2] * kSize, count, head_dim * kSize);
}

// Each step covers two chunks of depth: 16 elements of 16 bits, or 8 of 32. ldmatrix deals out both alike.
template <class Tile>
FUSEDOPS_INLINE void load_queries(u32 (&a)[4], Tile q, int block, int chunk) {
  const int row = threadIdx.x / kWarpSize * kBlocks * kFragmentRows + lane_index() % 16;
  load_matrices(a, q.address(row, lane_index() / 16, block * kFragmentRows, chunk));
}

// The B operands for two groups of 8 keys.
template <class Tile>
FUSEDOPS_INLINE void load_keys(u32 (&b)[4], Tile k, int key, int chunk) {
  load_matrices(b, k.address(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2, key, chunk));
}

template <Dtype kType>
struct Products {
  template <class Queries, class Keys>
  FUSEDOPS_INLINE static void score(Scores (&scores)[kBlocks], Queries q, Keys k) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) fill(scores[block], 0.f);
#pragma unroll
    for (int chunk = 0; chunk < Queries::kChunks; chunk += 2) {
      u32 a[kBlocks][4];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) load_queries(a[block], q, block, chunk);
#pragma unroll
      for (int key = 0; key < Config::kTileK; key += 16) {
        u32 b[4];
        load_keys(b, k, key, chunk);
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          mma<kType>(scores[block] + key / 2, a[block], b[0], b[1]);
          mma<kType>(scores[block] + key / 2 + 4, a[block], b[2], b[3]);
        }
      }
    }
  }

  // The output may be narrower than the tile.
  template <int kCount, class Values>
  FUSEDOPS_INLINE static void weigh(float (&output)[kBlocks][kCount], const Scores (&weights)[kBlocks], Values v) {
    u32 a[kBlocks][Config::kTileK / 4];
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) pack_fragment<kType>(a[block], weights[block]);
#pragma unroll
    for (int key = 0; key < Config::kTileK; key += 16) {
#pragma unroll
      for (int chunk = 0; chunk < 2 * kCount / kChunkChannels; chunk += 2) {
        u32 b[4];
        load_matrices<true>(b, v.address(lane_index() % 16, lane_index() / 16, key, chunk));
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          mma<kType>(output[block] + 4 * chunk, a[block] + key / 4, b[0], b[1]);
          mma<kType>(output[block] + 4 * chunk + 4, a[block] + key / 4, b[2], b[3]);
        }
      }
    }
  }
};

// fp32 always runs with one block of queries a warp.
template <>
struct Products<Dtype::kFloat32> {
  template <int kOne, class Queries, class Keys>
  FUSEDOPS_INLINE static void score(Scores (&scores)[kOne], Queries q, Keys k) {
    SplitSum<Config::kFewChannels> sums[Config::kTileK / 8];
#pragma unroll
    for (int chunk = 0; chunk < Queries::kChunks; chunk += 2) {
      u32 bits[4];
      load_queries(bits, q, 0, chunk);
      const Split<4> a = split(bits);
#pragma unroll
      for (int key = 0; key < Config::kTileK; key += 16) {
        load_keys(bits, k, key, chunk);
        const Split<4> b = split(bits);
        sums[key / 8].add(a, b.high, b.low);
        sums[key / 8 + 1].add(a, b.high + 2, b.low + 2);
      }
    }
#pragma unroll
    for (int i = 0; i < Config::kTileK / 2; ++i) scores[0][i] = sums[i / 4][i % 4];
  }

  // A lane holds the weights of keys 2t and 2t + 1, where the instruction expects t and t + 4. The order of a sum's
  // terms is free, so the values are read in the weights' order.
  template <int kOne, int kCount, class Values>
  FUSEDOPS_INLINE static void weigh(float (&output)[kOne][kCount], const Scores (&weights)[kOne], Values v) {
    Split<4> a[Config::kTileK / 8];
#pragma unroll
    for (int i = 0; i < Config::kTileK / 2; ++i) a[i / 4].set(i % 2 * 2 + half_of(i), weights[0][i]);
#pragma unroll
    for (int chunk = 0; chunk < 2 * kCount / kChunkChannels; chunk += 2) {
      SplitSum<Config::kFewChannels> sum;
#pragma unroll
      for (int key = 0; key < Config::kTileK; key += 8) {
        Split<2> b;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u32 address = v.address(2 * lane_in_quad() + i, lane_row() / 4, key, chunk);
          b.set(i, load_shared(address + lane_row() % 4 * sizeof(float)));
        }
        sum.add(a[key / 8], b.high, b.low);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) output[0][2 * chunk + i] += sum[i];
    }
  }
};

}  // namespace fusedops
