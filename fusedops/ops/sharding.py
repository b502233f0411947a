"""The ops on DTensors: which shardings let each rank work on its own part, with no communication."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fusedops.internals.dispatch import tree_map_only
from fusedops.ops.traits import Way

if TYPE_CHECKING:
    from fusedops.ops.call import Call


def is_sharded(value: object) -> bool:
    """Nothing can be a DTensor until its module, which is slow to import, has been."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_shards(values: Iterable[object]) -> bool:
    return any(map(is_sharded, values))


class Split:
    """How one call is split over each axis of its mesh. Where no way fits, every rank does all the work."""

    def __init__(self, ways: Sequence[Way], operands: Mapping[str, Any]) -> None:
        self.operands: dict[str, Any] = {name: x for name, x in operands.items() if isinstance(x, Tensor)}
        self.mesh = next(x for x in self.operands.values() if is_sharded(x)).device_mesh
        self.ways: list[Way | None] = []
        for index in range(self.mesh.ndim):
            self.ways.append(next((way for way in ways if self._fits(way, index)), None))

    def placements(self, name: str, of_gradient: bool = False) -> tuple[Any, ...]:
        """Each rank has only its share of the gradient of an operand that a split op reads whole."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        def placement(way: Way | None) -> Any:
            if way and (axis := self._axis(way, name)) is not None:
                return Shard(axis)
            return Partial() if way and of_gradient else Replicate()

        return tuple(map(placement, self.ways))

    def result_placements(self, result: Tensor) -> tuple[Any, ...]:
        from torch.distributed.tensor import Replicate, Shard

        return tuple(Shard(result.dim() + way.result_axis) if way else Replicate() for way in self.ways)

    def _axis(self, way: Way, name: str) -> int | None:
        x, axis = self.operands.get(name), way.axes.get(name)
        return None if x is None or axis is None or -axis > x.dim() or x.shape[axis] == 1 else x.dim() + axis

    def _fits(self, way: Way, index: int) -> bool:
        name = next(iter(way.axes))
        lead: Any = self.operands.get(name)
        axis = self._axis(way, name)
        if axis is None or not is_sharded(lead) or type(lead.placements[index]).__name__ != "Shard":
            return False
        parts = math.prod(self.mesh.size(i) for i, earlier in enumerate([*self.ways, way]) if earlier is way)
        axes = ((x, self._axis(way, name)) for name, x in self.operands.items())
        return lead.placements[index].dim % lead.dim() == axis and all(
            axis is None or x.shape[axis] % parts == 0 for x, axis in axes
        )


def call_on_shards(call: "Call") -> Any:
    """Runs a public op on this rank's parts. A plain tensor among the arguments counts as replicated."""
    from torch.distributed.tensor import DTensor

    split, parts = Split(call.sharding, vars(call)), {}
    for name, x in split.operands.items():
        whole: Any = x if is_sharded(x) else DTensor.from_local(x, split.mesh, run_check=False)
        placed = whole.redistribute(split.mesh, split.placements(name))
        parts[name] = placed.to_local(grad_placements=split.placements(name, of_gradient=True))

    def joined(result: Tensor) -> Tensor:
        return DTensor.from_local(result, split.mesh, split.result_placements(result), run_check=False)

    return tree_map_only(Tensor, joined, call.replace(**parts).run())
