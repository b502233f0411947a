// The warp-level matrix product: 16 rows of A by 32 bytes of depth, times 8 columns of B, added to four floats a lane.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

// For kFloat32 the operands are TF32: the low 13 bits of each are ignored.
template <Dtype kType>
FUSEDOPS_INLINE void mma(float* d, const u32* a, u32 b0, u32 b1) {
#define FUSEDOPS_MMA(SHAPE_AND_TYPES)                                                                            \
  asm("mma.sync.aligned." SHAPE_AND_TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Dtype::kFloat32) {
    FUSEDOPS_MMA("m16n8k8.row.col.f32.tf32.tf32");
  } else if constexpr (kType == Dtype::kBFloat16) {
    FUSEDOPS_MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else if constexpr (kArch >= 80) {
    FUSEDOPS_MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
  }
#undef FUSEDOPS_MMA
}

}  // namespace fusedops
