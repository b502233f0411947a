// Adjacent elements, moved with the widest accesses that their size allows and worked on as floats.
#pragma once

#include "ptx/convert.cuh"

namespace fusedops {

// Elements as they lie in memory. Keeping the load apart from the conversion lets several loads be in flight at once.
template <Dtype kType, int kCount>
struct alignas(lesser(kCount* size_of(kType), 16)) Vector {
  static constexpr bool kPaired = kType != Dtype::kFloat32 && kCount % 2 == 0;
  template <bool kWords, class = void>
  struct Unit {
    using Type = Element<kType>;
  };
  template <class Unused>
  struct Unit<true, Unused> {
    using Type = u32;
  };

  typename Unit<kPaired>::Type units[kPaired ? kCount / 2 : kCount];

  FUSEDOPS_INLINE static Vector load(const void* base, Index offset) {
    return *reinterpret_cast<const Vector*>(static_cast<const Element<kType>*>(base) + offset);
  }

  FUSEDOPS_INLINE void store(void* base, Index offset) const {
    *reinterpret_cast<Vector*>(static_cast<Element<kType>*>(base) + offset) = *this;
  }

  FUSEDOPS_INLINE static Vector round(const float* values) {
    Vector rounded;
#pragma unroll
    for (int i = 0; i < kCount; i += 1 + kPaired) {
      if constexpr (kPaired) {
        rounded.units[i / 2] = pack<kType>(values[i], values[i + 1]);
      } else {
        rounded.units[i] = from_float<kType>(values[i]);
      }
    }
    return rounded;
  }

  FUSEDOPS_INLINE float operator[](int i) const {
    if constexpr (kPaired) {
      return i % 2 ? unpack<kType>(units[i / 2]).y : unpack<kType>(units[i / 2]).x;
    } else {
      return to_float<kType>(units[i]);
    }
  }
};

}  // namespace fusedops
