// Moving data between global memory, shared memory and registers, on every card.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

extern __shared__ __align__(1024) unsigned char dynamic_shared[];

FUSEDOPS_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

FUSEDOPS_INLINE void store_shared(u32 address, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

FUSEDOPS_INLINE void store_shared_half(u32 address, unsigned short value) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

FUSEDOPS_INLINE float load_shared(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

FUSEDOPS_INLINE uint2 load_shared_pair(u32 address) {
  uint2 value;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "r"(address) : "memory");
  return value;
}

FUSEDOPS_INLINE uint4 load_shared_run(u32 address) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

FUSEDOPS_INLINE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

FUSEDOPS_INLINE void prefetch_to_l1(const void* source) { asm volatile("prefetch.global.L1 [%0];" ::"l"(source)); }

// 16 bits into the low half of a word. The compiler adds no conversion, which would wait for the load.
FUSEDOPS_INLINE u32 load_half_word(const void* source) {
  u32 value;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(value) : "l"(source));
  return value;
}

// 16 bytes that will not be needed again, so that they evict nothing from L1. Gives zeros unless `valid`.
FUSEDOPS_INLINE uint4 load_once(const void* source, bool valid) {
  uint4 value = {};
  asm volatile(
      "{ .reg .pred valid; setp.ne.b32 valid, %5, 0; @valid ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(source), "r"(int(valid)));
  return value;
}

// A policy for L2, from Ampere on.
FUSEDOPS_INLINE u64 evict_first() {
  u64 policy = 0;
  if constexpr (kArch >= 80) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// As `load_once`, and they are the first to leave L2 too.
FUSEDOPS_INLINE uint4 load_streaming(const void* source, bool valid) {
  if constexpr (kArch >= 80) {
    uint4 value = {};
    asm volatile(
        "{ .reg .pred valid; setp.ne.b32 valid, %5, 0;"
        "  @valid ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %6; }"
        : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
        : "l"(source), "r"(int(valid)), "l"(evict_first()));
    return value;
  } else {
    return load_once(source, valid);
  }
}

// Copies 16 bytes from global memory, or writes zeros without reading it. Turing has no asynchronous copy.
FUSEDOPS_INLINE void copy_or_zero(u32 address, const void* source, bool valid) {
  if constexpr (kArch >= 80) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    store_shared(address, valid ? __ldg(static_cast<const uint4*>(source)) : uint4{});
  }
}

// Ends a group of this thread's copies.
FUSEDOPS_INLINE void commit_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Returns once all but this thread's latest kPending groups have landed. With none pending, that is all its copies.
template <int kPending>
FUSEDOPS_INLINE void wait_for_own_copies() {
  if constexpr (kPending == 0) commit_copies();
  if constexpr (kArch >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Returns once the copies of every thread in the block have landed.
FUSEDOPS_INLINE void wait_for_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Four matrices of 8 rows by 16 bytes. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
template <bool kTransposed = false>
FUSEDOPS_INLINE void load_matrices(u32 (&m)[4], u32 address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
}

// The inverse of load_matrices, from Hopper on.
FUSEDOPS_INLINE void store_matrices(u32 address, const u32* m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m[0]), "r"(m[1]),
               "r"(m[2]), "r"(m[3])
               : "memory");
}

}  // namespace fusedops
