// Whether a tensor can be moved `count` elements at a time.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "common/types.h"

namespace fusedops::cuda {

constexpr int kWidestAccess = 16;              // bytes
constexpr int kWidestRun = kWidestAccess / 2;  // 16-bit elements

inline bool is_aligned(const void* data, Dtype dtype, Index stride, int count) {
  const int bytes = lesser(count * size_of(dtype), kWidestAccess);
  return (reinterpret_cast<uintptr_t>(data) | stride * size_of(dtype)) % bytes == 0;
}

inline bool is_aligned(const Rows& rows, int count) { return is_aligned(rows.data, rows.dtype, rows.stride, count); }

inline bool is_aligned(const Strided& tensor, int count) {
  const Index* strides = tensor.strides;
  return tensor.dtype == Dtype::kNone ||
         (strides[3] == 1 && is_aligned(tensor.data, tensor.dtype, strides[0] | strides[1] | strides[2], count));
}

// `widest` elements if the width and every tensor allow it, or else one.
inline int widest_vector(int widest, int width, std::initializer_list<Rows> tensors) {
  for (const Rows& rows : tensors) {
    if (width % widest != 0 || !is_aligned(rows, widest)) return 1;
  }
  return widest;
}

inline int power_of_two_at_least(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

}  // namespace fusedops::cuda
