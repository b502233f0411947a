// Sizes or strides. A call makes dozens, so those of up to kInline axes stay off the heap.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <ostream>
#include <utility>

#include "common/types.h"

namespace fusedops::ops {

class Shape {
 public:
  Shape() = default;
  Shape(size_t axes, int64_t value) : axes_(axes), few_{value, value, value, value} {
    if (axes > kInline) std::fill_n((many_ = std::make_unique<int64_t[]>(axes)).get(), axes, value);
  }
  Shape(const Shape& other) { *this = other; }
  Shape(Shape&& other) noexcept { *this = std::move(other); }
  Shape& operator=(const Shape& other) {
    if (other.many_) return *this = other.long_copy();
    axes_ = other.axes_, few_ = other.few_, many_.reset();
    return *this;
  }
  Shape& operator=(Shape&& other) noexcept {
    axes_ = std::exchange(other.axes_, 0), few_ = other.few_, many_ = std::move(other.many_);
    return *this;
  }
  Shape(const int64_t* first, const int64_t* last) : Shape(last - first, 0) { std::copy(first, last, begin()); }
  Shape(std::initializer_list<int64_t> values) : Shape(values.begin(), values.end()) {}

  size_t size() const { return axes_; }
  const int64_t* data() const { return many_ ? many_.get() : few_.data(); }
  const int64_t* begin() const { return data(); }
  const int64_t* end() const { return data() + axes_; }
  int64_t* begin() { return const_cast<int64_t*>(data()); }
  int64_t* end() { return begin() + axes_; }
  int64_t operator[](size_t axis) const { return begin()[axis]; }
  int64_t& operator[](size_t axis) { return begin()[axis]; }
  bool operator==(const Shape& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }
  bool operator!=(const Shape& other) const { return !(*this == other); }

  Index elements() const {
    Index count = 1;
    for (const int64_t size : *this) count *= size;
    return count;
  }

  Shape without_last(int count = 1) const { return Shape(begin(), end() - count); }

  Shape followed_by(std::initializer_list<int64_t> more) const {
    Shape longer(size() + more.size(), 0);
    std::copy(more.begin(), more.end(), std::copy(begin(), end(), longer.begin()));
    return longer;
  }

  Shape dense_strides() const {
    Shape strides(size(), 1);
    for (int axis = int(size()) - 1; axis > 0; --axis)
      strides[axis - 1] = strides[axis] * greater<int64_t>((*this)[axis], 1);
    return strides;
  }

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << "[";
    for (size_t axis = 0; axis < shape.size(); ++axis) out << (axis ? ", " : "") << shape[axis];
    return out << "]";
  }

 private:
  __attribute__((cold, noinline)) Shape long_copy() const { return Shape(begin(), end()); }

  static constexpr size_t kInline = 4;
  size_t axes_ = 0;
  std::array<int64_t, kInline> few_ = {};
  std::unique_ptr<int64_t[]> many_;
};

}  // namespace fusedops::ops
