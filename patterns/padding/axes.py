"""Proves that an op is per-token, by following the axes that run over tokens from its result to its operands.

Axes count from the last, as broadcasting aligns them.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.patterns.graph.nodes import (
    calls,
    first,
)
from fusedops.patterns.graph.per_row import REGROUPINGS, is_equal, links, shape_of

# (the batch's axis, the length's axis), or the one axis that runs over both
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Batch:
    samples: Any
    length: Any

    def heads_axes(self) -> Axes:
        """Of [batch, heads, tokens, dim]. A batch of one needs no axis."""
        return (-2,) if is_equal(self.samples, 1) else (-4, -2)

    def sizes(self, axes: Axes) -> tuple[Any, ...]:
        return (self.samples, self.length) if len(axes) == 2 else (self.samples * self.length,)

    def spans(self, node: Node, axes: Axes) -> bool:
        """Whether the tensor has every token, rather than being broadcast over some."""
        shape = shape_of(node)
        return all(
            -axis <= len(shape) and is_equal(shape[axis], size)
            for axis, size in zip(axes, self.sizes(axes), strict=True)
        )

    def operand_axes(self, node: Node, axes: Axes) -> dict[Node, Axes] | None:
        """Where each operand has the tokens that the result has at `axes`. None if the op mixes or moves tokens."""
        if calls(node, *REGROUPINGS):
            moved = self._regrouped(axes, shape_of(node), shape_of(first(node)))
            return {first(node): moved} if moved else None
        found = links(node)
        if found is None or any(axis not in link for link in found.values() for axis in axes):
            return None
        return {operand: tuple(link[axis] for axis in axes) for operand, link in found.items()}

    def result_axes(self, node: Node, operand: Node, axes: Axes) -> Axes | None:
        """The inverse of `operand_axes`: where the result has an operand's tokens."""
        if calls(node, *REGROUPINGS):
            return self._regrouped(axes, shape_of(operand), shape_of(node))
        back = {source: axis for axis, source in (links(node) or {}).get(operand, {}).items()}
        return tuple(back[axis] for axis in axes) if all(axis in back for axis in axes) else None

    def _regrouped(self, axes: Axes, old: tuple[Any, ...], new: tuple[Any, ...]) -> Axes | None:
        """The token axes after a reshape: those with the same size, and the same stride in a dense tensor."""

        def find(size: Any, step: Any) -> list[int]:
            fitting = (axis for axis in range(-len(new), 0) if is_equal(new[axis], size))
            return [axis for axis in fitting if is_equal(math.prod(new[axis:][1:]), step)][-1:]

        if any(-axis > len(old) for axis in axes):
            return None
        token_step = math.prod(old[axes[-1] :][1:])
        sample_step = math.prod(old[axes[0] :][1:]) if len(axes) == 2 else token_step * self.length
        apart = [*find(self.samples, sample_step), *find(self.length, token_step)]
        if len(apart) == 2 and not is_equal(self.samples, 1):
            return tuple(apart)
        merged = find(self.samples * self.length, token_step) if is_equal(sample_step, token_step * self.length) else []
        return tuple(merged) or None
