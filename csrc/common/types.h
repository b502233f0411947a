// The headers in this folder describe each op's work as plain data. The ops, the CPU kernels and the device code all
// include them, so they use no standard header: NVRTC has none.
#pragma once

// The CPU kernels are built once per instruction set. An out-of-line copy of a shared function could be linked into
// code that runs on a processor without that set, so shared functions are always inlined.
#define FUSEDOPS_INLINE __attribute__((always_inline)) inline

#ifdef __CUDACC_RTC__
#define FUSEDOPS_UNROLL _Pragma("unroll")
#else
#define FUSEDOPS_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fusedops {

using Index = long long;

// The last two only hold quantised operands. FP8 has four bits of exponent, and no infinity.
enum class Dtype : int { kNone, kFloat32, kFloat16, kBFloat16, kInt8, kFloat8 };

FUSEDOPS_INLINE constexpr bool is_byte(Dtype dtype) { return dtype >= Dtype::kInt8; }
FUSEDOPS_INLINE constexpr int size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : is_byte(dtype) ? 1 : 2; }

template <class T>
FUSEDOPS_INLINE constexpr T ceil_div(T count, T step) {
  return (count + step - 1) / step;
}

template <class T>
FUSEDOPS_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FUSEDOPS_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FUSEDOPS_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// Evenly spaced rows whose elements are adjacent. An absent operand has the type kNone.
struct Rows {
  void* data;
  Index stride;  // in elements, like every stride here
  Dtype dtype;
};

// Four axes with any strides. A stride of zero broadcasts.
struct Strided {
  void* data;
  Index strides[4];
  Dtype dtype;

  FUSEDOPS_INLINE constexpr Index offset(Index i0, Index i1, Index i2 = 0, Index i3 = 0) const {
    return i0 * strides[0] + i1 * strides[1] + i2 * strides[2] + i3 * strides[3];
  }
};

constexpr float kLog2E = 1.4426950408889634f;

}  // namespace fusedops
