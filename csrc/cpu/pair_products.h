// bf16 products with sums in fp32, on the instructions that multiply pairs: AMX's, and those of AVX-512.
//
// Each gives c = a b, or with kAdds c += a b, for whole blocks of rows and of depth. A row of the panel b holds two
// depths, in each lane's halves.
#pragma once

#include "cpu/kernels.h"
#include "cpu/panel.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

using PairRow = Words[kPanelVectors];

struct PairMatrix {
  const void* data;
  Index row_bytes;

  FUSEDOPS_INLINE const unsigned* at(int row, int pair) const {
    return reinterpret_cast<const unsigned*>(static_cast<const char*>(data) + row * row_bytes) + pair;
  }
};

struct VectorPairs {
  template <bool kAdds = false>
  __attribute__((target("avx512bf16"))) static void multiply(PanelRow* c, PairMatrix a, int rows, const PairRow* b,
                                                             int depth) {
    constexpr int kRows = 8;
    for (int first = 0; first < rows; first += kRows) {
      __m512 sums[kRows][kPanelVectors] = {};
      if constexpr (kAdds) __builtin_memcpy(sums, c + first, sizeof(sums));
      for (int pair = 0; pair < depth / 2; ++pair) {
        FUSEDOPS_UNROLL
        for (int i = 0; i < kRows * kPanelVectors; ++i) {
          const int row = i / kPanelVectors, v = i % kPanelVectors;
          const Words factors = Words{} + *a.at(first + row, pair);
          sums[row][v] = _mm512_dpbf16_ps(sums[row][v], __m512bh(factors), __m512bh(b[pair][v]));
        }
      }
      FUSEDOPS_UNROLL
      for (int i = 0; i < kRows * kPanelVectors; ++i)
        c[first + i / kPanelVectors][i % kPanelVectors] = sums[i / kPanelVectors][i % kPanelVectors];
    }
  }
};

// While one lives, its thread has eight tiles of 16 rows by 64 bytes. Four hold sums, and two each of a and b.
class TilePairs {
 public:
  __attribute__((target("amx-tile"))) TilePairs() {
    struct alignas(64) Shapes {
      unsigned char palette, reserved[15];
      unsigned short row_bytes[16];
      unsigned char rows[16];
    };
    static const Shapes shapes = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
  }
  __attribute__((target("amx-tile"))) ~TilePairs() { _tile_release(); }

  struct Idle {
    FUSEDOPS_INLINE void operator()() const {}
  };

  // `meanwhile` is called after each block of depth, to give the vector units work while the tiles multiply. With
  // kStreams, b is read once, and leaves L1 to a.
  template <bool kAdds = false, bool kStreams = false, class Meanwhile = Idle>
  __attribute__((target("amx-tile,amx-bf16,avx512bf16"))) static void multiply(PanelRow* c, PairMatrix a, int rows,
                                                                               const PairRow* b, int depth,
                                                                               Meanwhile&& meanwhile = {}) {
    constexpr int kSide = 16;
    asm volatile("" ::: "memory");  // GCC does not know that a tile's load reads memory
    for (int row = 0; row < rows; row += kPairBlock) {
      if constexpr (kAdds) {
        _tile_loadd(0, &c[row][0], sizeof(PanelRow));
        _tile_loadd(1, &c[row][1], sizeof(PanelRow));
        _tile_loadd(2, &c[row + kSide][0], sizeof(PanelRow));
        _tile_loadd(3, &c[row + kSide][1], sizeof(PanelRow));
      } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
      }
      for (int pair = 0; pair < depth / 2; pair += kSide) {
        _tile_loadd(4, a.at(row, pair), a.row_bytes);
        if constexpr (kStreams) _tile_stream_loadd(6, &b[pair][0], sizeof(PairRow));
        if constexpr (!kStreams) _tile_loadd(6, &b[pair][0], sizeof(PairRow));
        _tile_dpbf16ps(0, 4, 6);
        if constexpr (kStreams) _tile_stream_loadd(7, &b[pair][1], sizeof(PairRow));
        if constexpr (!kStreams) _tile_loadd(7, &b[pair][1], sizeof(PairRow));
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, a.at(row + kSide, pair), a.row_bytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
        meanwhile();
      }
      asm volatile("" ::: "memory");
      _tile_stored(0, &c[row][0], sizeof(PanelRow));
      _tile_stored(1, &c[row][1], sizeof(PanelRow));
      _tile_stored(2, &c[row + kSide][0], sizeof(PanelRow));
      _tile_stored(3, &c[row + kSide][1], sizeof(PanelRow));
    }
    asm volatile("" ::: "memory");
  }
};

}  // namespace fusedops::cpu::FUSEDOPS_ISA
