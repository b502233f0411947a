"""The ops on DTensors: which shardings let each rank work on its own part, with no communication."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class Way:
    """One way to split an op. Axes count from the last, and the first operand's placement decides if it is taken.

    An operand that is not named, or that broadcasts along its axis, is replicated.
    """

    axes: Mapping[str, int]
    result_axis: int


def _along(names: str, *axes: int) -> list[Way]:
    return [Way(dict.fromkeys(names.split(), axis), axis) for axis in axes]


ROW_AXES = (-2, -3, -4)
NORM = _along("x residual", *ROW_AXES)
ELEMENTWISE = _along("x other", -1, *ROW_AXES)
WAYS = {
    "attention": _along("q k v mask bias", -3, -4),
    "attention_varlen": _along("q k v", -2),
    **dict.fromkeys(("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"), NORM),
    "rotary": _along("q k cos sin", *ROW_AXES),
    "linear": [Way({"weight": -2, "bias": -1, "residual": -1}, -1), *_along("x residual", *ROW_AXES)],
    "gated_linear": [Way({"gate_weight": -2, "up_weight": -2}, -1), *_along("x", *ROW_AXES)],
    "matmul": _along("b bias c", -1) + _along("a c", -2) + _along("a b c", -3, -4),
}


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


def call_on_shards(op: Any, *args: Any) -> Any:
    """Runs a public op on this rank's parts. A plain tensor among the arguments counts as replicated."""
    from torch.distributed.tensor import DTensor

    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=True))
    split = Split(WAYS.get(op._opname, ()), named)
    for name, x in split.operands.items():
        whole: Any = x if is_sharded(x) else DTensor.from_local(x, split.mesh, run_check=False)
        placed = whole.redistribute(split.mesh, split.placements(name))
        named[name] = placed.to_local(grad_placements=split.placements(name, of_gradient=True))

    def joined(result: Tensor) -> Tensor:
        return DTensor.from_local(result, split.mesh, split.result_placements(result), run_check=False)

    return tree_map_only(Tensor, joined, op(*named.values()))
