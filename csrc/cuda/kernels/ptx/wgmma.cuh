// Hopper's warpgroup matrix product: a 64 x 16 tile of A times a 16 x N tile of B, into N / 2 registers a thread.
#pragma once

#include "launch_params.h"
#include "ptx/convert.cuh"

namespace fusedops {

constexpr int kWgmmaRows = 64;
constexpr int kWgmmaDepthBytes = 32, kWgmmaDepth = kWgmmaDepthBytes / 2;

// Describes an operand held as TMA boxes with the 128-byte swizzle.
class Descriptor {
 public:
  // `box_bytes` is the distance between boxes, which only an operand with N as its fastest axis steps over.
  FUSEDOPS_INLINE explicit Descriptor(u32 address, u32 box_bytes = 0)
      : low_((address & kAddressMask) >> 4 | box_bytes >> 4 << 16) {}

  FUSEDOPS_INLINE u64 at(u32 bytes) const { return u64(kHigh) << 32 | (low_ + (bytes >> 4)); }

 private:
  static constexpr u32 kAddressMask = 0x3ffff;
  static constexpr u32 kSwizzle128 = 1u << 30;
  static constexpr u32 kHigh = kSwizzle128 | 8 * kBoxRowBytes >> 4;  // with the distance between groups of 8 rows
  u32 low_;
};

// Describes 8 rows with no swizzle. Their runs of 16 bytes lie together, and those of the next depth `step` bytes on.
FUSEDOPS_INLINE u64 describe_runs(u32 address, u32 step) { return (address & 0x3ffff) >> 4 | step >> 4 << 16; }

FUSEDOPS_INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUSEDOPS_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FUSEDOPS_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving a use of the registers across here.
template <int kCount>
FUSEDOPS_INLINE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
FUSEDOPS_INLINE void pin(u32 (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// An asm statement needs its operands spelled out, so each width is stamped from these lists.
// clang-format off
#define FUSEDOPS_REGISTERS_4 "%0, %1, %2, %3"
#define FUSEDOPS_REGISTERS_8 FUSEDOPS_REGISTERS_4 ", %4, %5, %6, %7"
#define FUSEDOPS_REGISTERS_16 FUSEDOPS_REGISTERS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FUSEDOPS_REGISTERS_32 FUSEDOPS_REGISTERS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FUSEDOPS_REGISTERS_48 FUSEDOPS_REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FUSEDOPS_REGISTERS_56 FUSEDOPS_REGISTERS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FUSEDOPS_REGISTERS_64 FUSEDOPS_REGISTERS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FUSEDOPS_REGISTERS_80 FUSEDOPS_REGISTERS_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define FUSEDOPS_REGISTERS_96 FUSEDOPS_REGISTERS_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FUSEDOPS_REGISTERS_112 FUSEDOPS_REGISTERS_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define FUSEDOPS_REGISTERS_128 FUSEDOPS_REGISTERS_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define FUSEDOPS_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FUSEDOPS_OPERANDS_4 "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define FUSEDOPS_OPERANDS_8 FUSEDOPS_EIGHT(0)
#define FUSEDOPS_OPERANDS_16 FUSEDOPS_EIGHT(0), FUSEDOPS_EIGHT(8)
#define FUSEDOPS_OPERANDS_32 FUSEDOPS_OPERANDS_16, FUSEDOPS_EIGHT(16), FUSEDOPS_EIGHT(24)
#define FUSEDOPS_OPERANDS_48 FUSEDOPS_OPERANDS_32, FUSEDOPS_EIGHT(32), FUSEDOPS_EIGHT(40)
#define FUSEDOPS_OPERANDS_56 FUSEDOPS_OPERANDS_48, FUSEDOPS_EIGHT(48)
#define FUSEDOPS_OPERANDS_64 FUSEDOPS_OPERANDS_56, FUSEDOPS_EIGHT(56)
#define FUSEDOPS_OPERANDS_80 FUSEDOPS_OPERANDS_64, FUSEDOPS_EIGHT(64), FUSEDOPS_EIGHT(72)
#define FUSEDOPS_OPERANDS_96 FUSEDOPS_OPERANDS_80, FUSEDOPS_EIGHT(80), FUSEDOPS_EIGHT(88)
#define FUSEDOPS_OPERANDS_112 FUSEDOPS_OPERANDS_96, FUSEDOPS_EIGHT(96), FUSEDOPS_EIGHT(104)
#define FUSEDOPS_OPERANDS_128 FUSEDOPS_OPERANDS_112, FUSEDOPS_EIGHT(112), FUSEDOPS_EIGHT(120)

#define FUSEDOPS_WGMMA_ASM(TYPE, N, COUNT, KEEP, TAIL, ...) \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #KEEP ", 0;" \
               "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE \
               " {" FUSEDOPS_REGISTERS_##COUNT "}, " TAIL "; }" \
               : FUSEDOPS_OPERANDS_##COUNT : "r"(int(accumulate)), "l"(b), "n"(int(kTransposedB)), __VA_ARGS__)

#define FUSEDOPS_WGMMA_TYPED(...) \
  if constexpr (kType == Dtype::kFloat16) FUSEDOPS_WGMMA_ASM("f16", __VA_ARGS__); \
  else FUSEDOPS_WGMMA_ASM("bf16", __VA_ARGS__)

// d (+)= a * b, with A in shared memory or in four registers. A transposed operand has M or N as its fastest axis.
#define FUSEDOPS_WGMMA(N, COUNT, KEEP, B, TRANSPOSE, A0, A1, A2, A3) \
  template <Dtype kType, bool kTransposedB, bool kTransposedA = false> \
  FUSEDOPS_INLINE void wgmma(float (&d)[COUNT], u64 a, u64 b, bool accumulate) { \
    FUSEDOPS_WGMMA_TYPED(N, COUNT, KEEP, "%" #A0 ", %" #B ", keep, 1, 1, %" #A1 ", %" #TRANSPOSE, \
                         "l"(a), "n"(int(kTransposedA))); \
  } \
  template <Dtype kType, bool kTransposedB> \
  FUSEDOPS_INLINE void wgmma(float (&d)[COUNT], const u32* a, u64 b, bool accumulate) { \
    FUSEDOPS_WGMMA_TYPED(N, COUNT, KEEP, \
                         "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", keep, 1, 1, %" #TRANSPOSE, \
                         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
  }

FUSEDOPS_WGMMA(8, 4, 4, 5, 6, 7, 8, 9, 10)
FUSEDOPS_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
FUSEDOPS_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
FUSEDOPS_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
FUSEDOPS_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
FUSEDOPS_WGMMA(112, 56, 56, 57, 58, 59, 60, 61, 62)
FUSEDOPS_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
FUSEDOPS_WGMMA(160, 80, 80, 81, 82, 83, 84, 85, 86)
FUSEDOPS_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
FUSEDOPS_WGMMA(224, 112, 112, 113, 114, 115, 116, 117, 118)
FUSEDOPS_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)

// The same for TF32, whose operands' low 13 bits are ignored. A is in registers, and B's fastest axis is the depth.
#define FUSEDOPS_WGMMA_TF32(N, COUNT, KEEP, B, A0, A1, A2, A3) \
  FUSEDOPS_INLINE void wgmma_tf32(float (&d)[COUNT], const u32* a, u64 b, bool accumulate) { \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #KEEP ", 0;" \
                 "  wgmma.mma_async.sync.aligned.m64n" #N "k8.f32.tf32.tf32 {" FUSEDOPS_REGISTERS_##COUNT "}," \
                 " {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", keep, 1, 1; }" \
                 : FUSEDOPS_OPERANDS_##COUNT \
                 : "r"(int(accumulate)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
  }

FUSEDOPS_WGMMA_TF32(64, 32, 32, 33, 34, 35, 36, 37)
FUSEDOPS_WGMMA_TF32(96, 48, 48, 49, 50, 51, 52, 53)

// And for FP8, with both operands in shared memory and the depth as their fastest axis.
#define FUSEDOPS_WGMMA_FLOAT8(N, COUNT, KEEP, A, B) \
  FUSEDOPS_INLINE void wgmma_float8(float (&d)[COUNT], u64 a, u64 b, bool accumulate) { \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #KEEP ", 0;" \
                 "  wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" FUSEDOPS_REGISTERS_##COUNT "}," \
                 " %" #A ", %" #B ", keep, 1, 1; }" \
                 : FUSEDOPS_OPERANDS_##COUNT : "r"(int(accumulate)), "l"(a), "l"(b)); \
  }

FUSEDOPS_WGMMA_FLOAT8(64, 32, 32, 33, 34)
FUSEDOPS_WGMMA_FLOAT8(128, 64, 64, 65, 66)
FUSEDOPS_WGMMA_FLOAT8(192, 96, 96, 97, 98)
FUSEDOPS_WGMMA_FLOAT8(256, 128, 128, 129, 130)
// clang-format on

}  // namespace fusedops
