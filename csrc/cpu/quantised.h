// 8-bit matrices: widening them, rounding rows to FP8, and the product of a few rows with 8-bit weights.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"

namespace fusedops::cpu::FUSEDOPS_ISA {

typedef signed char Bytes __attribute__((vector_size(kLanes)));

// The compiler's own conversion takes several steps.
FUSEDOPS_INLINE Ints sign_extended(const signed char* source) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
#else
  Bytes bytes;
  __builtin_memcpy(&bytes, source, sizeof(bytes));
  return __builtin_convertvector(bytes, Ints);
#endif
}

template <Dtype kStored>
FUSEDOPS_INLINE Floats load_bytes(const signed char* source) {
  const Ints bytes = sign_extended(source);
  if constexpr (kStored == Dtype::kInt8) return __builtin_convertvector(bytes, Floats);
  // By way of fp16, since arithmetic on a subnormal float is slow. A carry out of the magnitude marks NaN.
  const Words bits = Words(bytes), is_nan = ((bits & 0x7f) + 1) & 0x80;
  return widen_float16(__builtin_convertvector((bits << 7 & 0xbf80) | is_nan << 7, Shorts)) * 0x1p8f;
}

// With zeros past `count`.
template <Dtype kStored>
FUSEDOPS_INLINE Floats load_bytes(const signed char* source, int count) {
  if (count >= kLanes) return load_bytes<kStored>(source);
  signed char rest[kLanes] = {};
  __builtin_memcpy(rest, source, count);
  return load_bytes<kStored>(rest);
}

inline const signed char* bytes_of(const Rows& matrix, Index row) {
  return static_cast<const signed char*>(matrix.data) + row * matrix.stride;
}

inline float first_of(const Rows& matrix, Index row) {
  float entry[kLanes];
  widen(entry, matrix.data, matrix.dtype, row * matrix.stride, 1);
  return entry[0];
}

template <Dtype kStored>
void widen_rows(const WideningProblem& problem, Index begin, Index end) {
  alignas(Floats) float values[kPiece];
  for (Index row = begin; row < end; ++row) {
    const float scale = first_of(problem.scale, row);
    for (int column = 0; column < problem.width; column += kPiece) {
      const int count = lesser(kPiece, problem.width - column);
      const signed char* source = bytes_of(problem.source, row) + column;
      for (int i = 0; i < count; i += kLanes) store(values + i, load_bytes<kStored>(source + i, count - i) * scale);
      store_floats(problem.y, row, column, values, count);
    }
  }
}

inline void widen_bytes(const WideningProblem& problem, Index begin, Index end) {
  (problem.source.dtype == Dtype::kInt8 ? widen_rows<Dtype::kInt8> : widen_rows<Dtype::kFloat8>)(problem, begin, end);
}

// To the nearest, and saturating.
FUSEDOPS_INLINE Bytes narrow_float8(Floats values) {
  constexpr unsigned kRebias = (127 - 7) << 23, kNan = 0x7f;
  const Floats size = magnitude(values) > kLargestFloat8 ? splat(kLargestFloat8) : magnitude(values);
  const Words bits = Words(size);
  // Adding 2^14 makes the hardware round to a multiple of 2^-9, the spacing of the subnormals.
  const Words byte = size < 0x1p-6f ? Words(size + 0x1p14f) - Words(splat(0x1p14f))
                                    : (bits - kRebias + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return __builtin_convertvector((size != size ? Words{} + kNan : byte) | (Words(values) >> 24 & 0x80), Bytes);
}

inline void round_rows(const RoundingProblem& problem, Index begin, Index end) {
  alignas(Floats) float values[kPiece];
  const Rows& x = problem.x;
  const Float8Rows& y = problem.y;
  for (Index row = begin; row < end; ++row) {
    const auto each_vector = [&](auto visit) {
      for (int column = 0; column < problem.width; column += kPiece) {
        const int count = lesser(kPiece, problem.width - column);
        widen(values, x.data, x.dtype, row * x.stride + column, count);
        for (int i = 0; i < count; i += kLanes) visit(load(values + i), column + i);
      }
    };
    Floats lanes = {};
    each_vector([&](Floats run, int) { lanes = magnitude(run) > lanes ? magnitude(run) : lanes; });
    float largest = 0.f;
    for (int lane = 0; lane < kLanes; ++lane) largest = greater(largest, lanes[lane]);
    Floats scale = splat((largest == 0.f && y.scaling.lifts_zero ? 1.f : largest) / kLargestFloat8);
    if (y.scaling.rounds_scale) {
      store_as(values, x.dtype, 0, scale);
      scale = load_as(values, x.dtype, 0);
    }
    y.scales[row] = scale[0];
    each_vector([&](Floats run, int column) {
      const Bytes bytes = narrow_float8(run / scale);
      __builtin_memcpy(static_cast<char*>(y.values.data) + row * y.values.stride + column, &bytes,
                       lesser(kLanes, problem.width - column));
    });
  }
}

// Sums along the lanes, for kRows rows and kColumns columns at once. A column past the last repeats it.
template <Dtype kStored, int kRows>
void multiply_bytes(const ByteProduct& problem, int first_row, int first_column, int end) {
  constexpr int kColumns = kLanes == 16 || kRows <= 2 ? 4 : 2;  // as the registers allow
  const float* x = static_cast<const float*>(problem.x.data) + first_row * problem.x.stride;
  for (; first_column < end; first_column += kColumns) {
    const signed char* weights[kColumns];
    for (int i = 0; i < kColumns; ++i) weights[i] = bytes_of(problem.weight, lesser(first_column + i, end - 1));
    Floats sums[kRows][kColumns] = {};
    const auto add = [&](int depth, int count) {
      FUSEDOPS_UNROLL
      for (int i = 0; i < kColumns; ++i) {
        const Floats weight = load_bytes<kStored>(weights[i] + depth, count);
        FUSEDOPS_UNROLL
        for (int row = 0; row < kRows; ++row) sums[row][i] += weight * load(x + row * problem.x.stride + depth);
      }
    };
    int depth = 0;
    for (; depth + kLanes <= problem.depth; depth += kLanes) add(depth, kLanes);
    if (depth < problem.depth) add(depth, problem.depth - depth);

    for (int column = first_column; column < lesser(first_column + kColumns, end); ++column) {
      const float scale = first_of(problem.scale, column);
      const float bias = problem.bias.data ? first_of({problem.bias.data, 1, problem.bias.dtype}, column) : 0.f;
      for (int row = 0; row < kRows; ++row) {
        const float y[kLanes] = {sum_of(sums[row][column - first_column]) * scale + bias};
        store_floats(problem.y, first_row + row, column, y, 1);
      }
    }
  }
}

template <Dtype kStored>
void multiply_bytes(const ByteProduct& problem, int begin, int end) {
  constexpr int kBlockColumns = 16;  // whose weights stay in the cache for all the rows
  for (; begin < end; begin += kBlockColumns) {
    const int last = lesser(begin + kBlockColumns, end);
    int row = 0;
    for (; row + 4 <= problem.rows; row += 4) multiply_bytes<kStored, 4>(problem, row, begin, last);
    for (; row + 2 <= problem.rows; row += 2) multiply_bytes<kStored, 2>(problem, row, begin, last);
    if (row < problem.rows) multiply_bytes<kStored, 1>(problem, row, begin, last);
  }
}

inline void byte_product(const ByteProduct& problem, Index begin, Index end) {
  if (problem.weight.dtype == Dtype::kInt8) return multiply_bytes<Dtype::kInt8>(problem, begin, end);
  multiply_bytes<Dtype::kFloat8>(problem, begin, end);
}

}  // namespace fusedops::cpu::FUSEDOPS_ISA
