// Every kernel computes in fp32. These move runs of elements between their stored type and floats.
#pragma once

#include "cpu/simd.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

typedef unsigned short Shorts __attribute__((vector_size(2 * kLanes)));

// The kernels walk long rows in pieces of this many floats, which live on the stack and in L1.
constexpr int kPiece = 1024;

FUSEDOPS_INLINE Floats widen_bfloat16(Shorts bits) { return Floats(__builtin_convertvector(bits, Words) << 16); }

FUSEDOPS_INLINE Shorts narrow_bfloat16(Floats values) {
  const Words bits = Words(values), nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(values != values ? Words{} + 0x7fc0 : nearest_even, Shorts);
}

#if defined(__AVX512F__)
FUSEDOPS_INLINE Floats widen_float16(Shorts bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }
FUSEDOPS_INLINE Shorts narrow_float16(Floats values) {
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
FUSEDOPS_INLINE Floats widen_float16(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
FUSEDOPS_INLINE Shorts narrow_float16(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#else
constexpr unsigned kFloatInfinity = 0x7f800000, kHalfInfinity = 0x7c00, kRebias = (127 - 15) << 23;

FUSEDOPS_INLINE Floats widen_float16(Shorts bits) {
  const Words wide = __builtin_convertvector(bits, Words), size = wide & 0x7fff;
  const Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
  const Words normal = size >= kHalfInfinity ? size << 13 | kFloatInfinity : (size << 13) + kRebias;
  return Floats((size < 0x400 ? subnormal : normal) | (wide & 0x8000) << 16);
}

FUSEDOPS_INLINE Shorts narrow_float16(Floats values) {
  const Floats size = magnitude(values);
  const Words bits = Words(size);
  // Adding one half makes the hardware round to a multiple of 2^-24, the spacing of fp16's subnormals.
  Words half =
      size < 0x1p-14f ? Words(size + 0.5f) - Words(splat(0.5f)) : (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  half = size >= 0x1p16f ? Words{} + kHalfInfinity : half;
  half = size != size ? Words{} + 0x7e00 : half;
  return __builtin_convertvector(half | (Words(values) >> 16 & 0x8000), Shorts);
}
#endif

// One vector, from or to elements of any type.
FUSEDOPS_INLINE Floats load_as(const void* data, Dtype dtype, Index offset) {
  if (dtype == Dtype::kFloat32) return load(static_cast<const float*>(data) + offset);
  Shorts bits;
  __builtin_memcpy(&bits, static_cast<const short*>(data) + offset, sizeof(bits));
  return dtype == Dtype::kFloat16 ? widen_float16(bits) : widen_bfloat16(bits);
}

FUSEDOPS_INLINE void store_as(void* data, Dtype dtype, Index offset, Floats values) {
  if (dtype == Dtype::kFloat32) return store(static_cast<float*>(data) + offset, values);
  const Shorts bits = dtype == Dtype::kFloat16 ? narrow_float16(values) : narrow_bfloat16(values);
  __builtin_memcpy(static_cast<short*>(data) + offset, &bits, sizeof(bits));
}

// `destination` has room for `count` rounded up to whole vectors, and gets zeros past `count`.
inline void widen(float* destination, const void* data, Dtype dtype, Index offset, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(destination + i, load_as(data, dtype, offset + i));
  if (i == count) return;
  Floats rest = {};
  __builtin_memcpy(&rest, static_cast<const char*>(data) + (offset + i) * size_of(dtype), (count - i) * size_of(dtype));
  store(destination + i, load_as(&rest, dtype, 0));
}

// Reads whole vectors of `source`, and writes exactly `count` elements.
inline void narrow(void* data, Dtype dtype, Index offset, const float* source, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store_as(data, dtype, offset + i, load(source + i));
  if (i == count) return;
  Floats rest;
  store_as(&rest, dtype, 0, load(source + i));
  __builtin_memcpy(static_cast<char*>(data) + (offset + i) * size_of(dtype), &rest, (count - i) * size_of(dtype));
}

// The run as whole vectors of floats: where it lies if it already is that, else widened into `buffer`.
FUSEDOPS_INLINE const float* floats_of(float* buffer, const void* data, Dtype dtype, Index offset, int count) {
  if (dtype == Dtype::kFloat32 && count % kLanes == 0) return static_cast<const float*>(data) + offset;
  widen(buffer, data, dtype, offset, count);
  return buffer;
}

FUSEDOPS_INLINE const float* floats_of(float* buffer, const Rows& rows, Index row, int column, int count) {
  return rows.dtype == Dtype::kNone ? nullptr
                                    : floats_of(buffer, rows.data, rows.dtype, row * rows.stride + column, count);
}

// Does nothing for an absent operand.
FUSEDOPS_INLINE void store_floats(const Rows& rows, Index row, int column, const float* source, int count) {
  if (rows.dtype != Dtype::kNone) narrow(rows.data, rows.dtype, row * rows.stride + column, source, count);
}

// For elements `stride` apart.
inline void gather(float* destination, const void* data, Dtype dtype, Index offset, Index stride, int count) {
  if (stride == 1) return widen(destination, data, dtype, offset, count);
  for (int i = 0; i < count; ++i) {
    float one[kLanes] = {};
    widen(one, data, dtype, offset + i * stride, 1);
    destination[i] = one[0];
  }
}

inline void scatter(void* data, Dtype dtype, Index offset, Index stride, const float* source, int count) {
  if (stride == 1) return narrow(data, dtype, offset, source, count);
  for (int i = 0; i < count; ++i) {
    const float one[kLanes] = {source[i]};
    narrow(data, dtype, offset + i * stride, one, 1);
  }
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
