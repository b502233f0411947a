#include "ops/overlap.h"

#include <algorithm>
#include <limits>

namespace fusedops::ops {
namespace {

// The axes longer than one, from the largest stride down.
std::vector<int> axes_by_stride(const Operand& x) {
  std::vector<int> axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) > 1) axes.push_back(axis);
  }
  std::sort(axes.begin(), axes.end(), [&x](int a, int b) { return x.stride(a) > x.stride(b); });
  return axes;
}

// The elements from the first to the last that `x` reaches through axes of a stride below `limit`.
Index span_below(const Operand& x, Index limit) {
  Index span = 1;
  for (const int axis : axes_by_stride(x)) span += x.stride(axis) < limit ? (x.size(axis) - 1) * x.stride(axis) : 0;
  return span;
}

}  // namespace

bool overlaps_itself(const Operand& x) {
  const std::vector<int> axes = axes_by_stride(x);
  for (size_t i = 0; i < axes.size(); ++i) {
    const Index stride = x.stride(axes[i]);
    if (span_below(x, stride) > stride || (i > 0 && stride == x.stride(axes[i - 1]))) return true;
  }
  return false;
}

// Two tensors are apart if their whole spans are, or if their strides from some period up are all multiples of it and
// their spans within one period are: the slices of a joint projection.
bool are_apart(const Operand& a, const Operand& b) {
  constexpr Index kWhole = std::numeric_limits<Index>::max();
  const Index gap = (static_cast<char*>(b.data) - static_cast<char*>(a.data)) / size_of(a.dtype);
  if (a.sizes.elements() == 0 || b.sizes.elements() == 0) return true;
  if (gap < 0) return are_apart(b, a);
  if (gap >= span_below(a, kWhole)) return true;
  for (const int candidate : axes_by_stride(a)) {
    const Index period = greater<Index>(a.stride(candidate), 1), start = gap % period;
    bool periodic = true;
    for (const Operand* x : {&a, &b}) {
      for (const int axis : axes_by_stride(*x)) periodic &= x->stride(axis) < period || x->stride(axis) % period == 0;
    }
    if (periodic && span_below(a, period) <= start && start + span_below(b, period) <= period) return true;
  }
  return false;
}

}  // namespace fusedops::ops
