#include "ops/operand.h"

#include <numeric>

namespace fusedops::ops {

bool Operand::broadcasts_to(const Shape& shape) const {
  if (sizes.size() > shape.size()) return false;
  for (int back = 1; back <= rank(); ++back) {
    if (size(-back) != 1 && size(-back) != shape[shape.size() - back]) return false;
  }
  return true;
}

Operand Operand::broadcast(const Shape& shape) const {
  Shape spread(shape.size(), 0);
  for (int back = 1; back <= rank(); ++back) spread[shape.size() - back] = size(-back) == 1 ? 0 : stride(-back);
  return view(shape, spread);
}

std::optional<Index> Operand::merged_stride(int axes) const {
  Index step = std::accumulate(sizes.begin() + axes, sizes.end(), Index(1), std::multiplies()), count = 1;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (sizes[axis] == 1) continue;
    if (count == 1) step = strides[axis];
    if (strides[axis] != step * count) return std::nullopt;
    count *= sizes[axis];
  }
  return step;
}

Strided Operand::strided() const {
  Strided result = {data, {}, dtype};
  for (int back = 1; back <= rank(); ++back) result.strides[4 - back] = size(-back) == 1 ? 0 : stride(-back);
  return result;
}

}  // namespace fusedops::ops
