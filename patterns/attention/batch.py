"""The axes before an attention's heads, such as [images, windows], as the one batch axis that the kernels take."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.patterns.attention.broadcasts import unexpanded
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, same, same_shape, value

OWN_AXES = 3  # heads, tokens and channels; of a mask, heads, queries and keys


@dataclass(frozen=True)
class Batch:
    edit: Edit
    sizes: list[Any]

    @staticmethod
    def of(edit: Edit, *operands: Node) -> "Batch | None":
        """None where q, k and v have no such axis, or one of the same size."""
        shapes = [value(x).shape[:-OWN_AXES] for x in operands]
        if len(shapes[0]) <= 1 and all(same_shape(shape, shapes[0]) for shape in shapes):
            return None
        axes = range(len(shapes[0]))
        owners = (next((x for x in operands if not same(value(x).shape[axis], 1)), operands[0]) for axis in axes)
        return Batch(edit, [edit.size(owner, axis) for axis, owner in enumerate(owners)])

    def folded(self, operand: Node) -> Node:
        whole = self.edit.emit(aten.expand.default, operand, [*self.sizes, *[-1] * OWN_AXES])
        return self.edit.emit(aten.flatten.using_ints, whole, 0, -OWN_AXES - 1)

    def folded_mask(self, mask: Node) -> Node:
        """Or a bias. One that every sample shares stays that small."""
        mask = unexpanded(mask)
        leading = value(mask).shape[:-OWN_AXES]
        if not leading:
            return mask
        if not all(same(size, 1) for size in leading):
            mask = self.edit.emit_once(aten.expand.default, mask, [*self.sizes, *[-1] * OWN_AXES])
        return self.edit.emit_once(aten.flatten.using_ints, mask, 0, -OWN_AXES - 1)

    def unfolded(self, y: Node) -> Node:
        return self.edit.emit(aten.unflatten.int, y, 0, self.sizes)
