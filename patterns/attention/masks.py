"""Reads a boolean mask as a band around the diagonal, which is plain arithmetic in the kernel, and whatever is left."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from fusedops.patterns.graph.nodes import (
    CASTS,
    RESHAPES,
    arguments,
    aten,
    calls,
    first,
    is_plain,
    is_tensor,
    is_written,
    number,
    packet,
    same,
    value,
)

QUERY, KEY = -2, -1
AND = (aten.__and__, aten.bitwise_and, aten.logical_and)
OR = (aten.__or__, aten.bitwise_or, aten.logical_or)
NOT = (aten.bitwise_not, aten.logical_not)
# `a op b` holds where `sign * (a - b) - strict >= 0`.
COMPARISONS = {aten.ge: (1, 0), aten.gt: (1, 1), aten.le: (-1, 0), aten.lt: (-1, 1)}


@dataclass(frozen=True)
class Affine:
    """An integer tensor whose elements are `constant + sum(slope * index along axis)`. Axes count from the last."""

    constant: int
    slopes: dict[int, int] = field(default_factory=dict)

    def plus(self, other: "Affine", sign: int = 1) -> "Affine":
        slopes = {
            axis: self.slopes.get(axis, 0) + sign * other.slopes.get(axis, 0) for axis in self.slopes | other.slopes
        }
        return Affine(self.constant + sign * other.constant, {axis: slope for axis, slope in slopes.items() if slope})


def _is_settled(argument: object) -> bool:
    """Whether the node keeps the value that it computed. One that is written in place later does not."""
    return is_tensor(argument) and not is_written(argument)


def affine(argument: Any) -> Affine | None:
    @cache  # the same node may be reached along many paths
    def of(each: Any) -> Affine | None:
        return Affine(each) if isinstance(each, int) else _affine(each, of)

    return of(argument)


def _affine(argument: Any, affine: Callable[[Any], Affine | None]) -> Affine | None:
    if not _is_settled(argument) or value(argument).dtype not in (torch.int32, torch.int64):
        return None
    shape = value(argument).shape
    long_axes = [axis for axis in range(-len(shape), 0) if not same(shape[axis], 1)]
    if calls(argument, aten.arange):
        named = arguments(argument)
        start, step = named.get("start", 0), named.get("step", 1)
        return Affine(start, dict.fromkeys(long_axes, step)) if isinstance(start, int) and step in (1, -1) else None
    if calls(argument, aten.add, aten.sub) and is_plain(argument):
        left, right = map(affine, argument.args[:2])
        return left and right and left.plus(right, 1 if calls(argument, aten.add) else -1)
    if not calls(argument, aten.expand, aten.unsqueeze, *RESHAPES) or not (inner := affine(first(argument))):
        return None
    if calls(argument, aten.expand) or _only_adds_leading_axes(argument):
        return inner
    if len(long_axes) == 1 and len(inner.slopes) == 1:
        [(axis, slope)] = inner.slopes.items()
        if same(value(first(argument)).shape[axis], shape[long_axes[0]]):
            return Affine(inner.constant, {long_axes[0]: slope})
    return None


def _only_adds_leading_axes(node: Node) -> bool:
    before, after = value(first(node)).shape, value(node).shape
    return len(after) >= len(before) and all(map(same, after, [1] * (len(after) - len(before)) + list(before)))


def _is_all_true(node: Any) -> bool:
    if not _is_settled(node):
        return False
    return calls(node, aten.ones, aten.new_ones, aten.ones_like) or (
        calls(node, aten.full) and number(node.args[1]) == 1
    )


def _conditions(node: Node, truth: bool) -> list[Affine] | None:
    """Expressions that are all at least zero exactly where the node equals `truth`."""
    if not _is_settled(node):
        return None
    if calls(node, aten.unsqueeze, *RESHAPES) and _only_adds_leading_axes(node):
        return _conditions(first(node), truth)
    if calls(node, *CASTS) and value(node).dtype == torch.bool:
        return _conditions(first(node), truth)
    if calls(node, aten.eq, aten.ne) and node.args[1] == 0 and not affine(first(node)):
        return _conditions(first(node), truth == calls(node, aten.ne))

    conditions = None
    if _is_all_true(node):
        conditions = [Affine(0)]
    elif calls(node, aten.tril, aten.triu) and _is_all_true(first(node)):
        diagonal, shape = arguments(node)["diagonal"], value(node).shape
        if isinstance(diagonal, int):
            slopes = {axis: slope for axis, slope in ((KEY, 1), (QUERY, -1)) if not same(shape[axis], 1)}
            conditions = [Affine(0).plus(Affine(-diagonal, slopes), 1 if calls(node, aten.triu) else -1)]
    elif calls(node, *COMPARISONS):
        sign, strict = COMPARISONS[packet(node)]
        return _compared(first(node), node.args[1], sign if truth else -sign, strict if truth else 1 - strict)
    return conditions if truth or not conditions else [Affine(-1).plus(conditions[0], -1)]


def _compared(a: Any, b: Any, sign: int, strict: int) -> list[Affine] | None:
    """Conditions for `sign * (a - b) - strict >= 0`, where `a` may be an absolute value with an upper bound."""
    absolute = calls(a, aten.abs) and _is_settled(a) and sign < 0
    left, right = affine(first(a) if absolute else a), affine(b)
    if not left or not right:
        return None
    sides = [left, Affine(0).plus(left, -1)] if absolute else [left]
    return [Affine(-strict).plus(side.plus(right, -1), sign) for side in sides]


@dataclass
class Visibility:
    """A query sees a key where `lowest <= key - query <= highest`, and each of the `terms` has its given value."""

    lowest: int | None = None
    highest: int | None = None
    terms: list[tuple[Node, bool]] = field(default_factory=list)

    def restrict(self, mask: Node, truth: bool = True) -> None:
        """Keeps only the keys where `mask` equals `truth`."""
        pending: list[Any] = [(mask, truth)]
        seen = set()
        while pending:
            mask, truth = part = pending.pop()
            if part in seen:
                continue
            seen.add(part)
            if calls(mask, aten.expand, *NOT) and _all_boolean(mask, first(mask)):
                pending.append((first(mask), truth != calls(mask, *NOT)))
            elif calls(mask, *(AND if truth else OR)) and _all_boolean(mask, *mask.args):
                pending += [(operand, truth) for operand in reversed(mask.args)]
            elif not self._take_as_band(_conditions(mask, truth)):
                self.terms.append(part)

    def limit(self, lowest: int | None = None, highest: int | None = None) -> None:
        self.lowest = max((bound for bound in (self.lowest, lowest) if bound is not None), default=None)
        self.highest = min((bound for bound in (self.highest, highest) if bound is not None), default=None)

    def _take_as_band(self, conditions: list[Affine] | None) -> bool:
        above, below = {KEY: 1, QUERY: -1}, {KEY: -1, QUERY: 1}
        binding = [c for c in conditions or [] if min(c.constant, *c.slopes.values(), 0) < 0]
        if conditions is None or any(condition.slopes not in (above, below) for condition in binding):
            return False
        for condition in binding:
            if condition.slopes == above:
                self.limit(lowest=-condition.constant)
            else:
                self.limit(highest=condition.constant)
        return True


def _all_boolean(*operands: Any) -> bool:
    return all(_is_settled(operand) and value(operand).dtype == torch.bool for operand in operands)
