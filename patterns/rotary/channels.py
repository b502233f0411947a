"""Follows single channels through the ops that only move or negate them.

A tensor's channels lie along its last few axes, its tail, and are numbered in order. A complex element is two channels.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fusedops.internals.graphs import CONJUGATES
from fusedops.ops.library import native
from fusedops.patterns.graph.nodes import (
    CASTS,
    PERMUTATIONS,
    SPLITS,
    arguments,
    aten,
    calls,
    first,
    is_tensor,
    number_of,
    operands,
    permutation,
    same_shape,
    value,
)
from fusedops.patterns.graph.per_row import REGROUPINGS
from fusedops.refusal import expect

MOST_CHANNELS = 16 * native.MAX_HEAD_SIZE  # a head may be cut from a joint projection
ALONG_AXES = (aten.slice, aten.narrow, aten.select, aten.flip, aten.roll, aten.cat, aten.stack, *PERMUTATIONS)
COMPLEX = (aten.view_as_complex, aten.view_as_real, aten.real, aten.imag, aten.complex, *CONJUGATES)


class Channel(NamedTuple):
    node: Node
    tail: int
    index: int  # type: ignore[assignment]
    sign: int = 1

    def times(self, sign: int) -> "Channel":
        return self._replace(sign=self.sign * sign)


def is_recast(node: object) -> bool:
    """A copy, or a cast that only rounds. fp64 counts, and so do the complex types among themselves."""
    if not calls(node, *CASTS, aten.clone, aten.contiguous, aten.resolve_conj):
        return False
    before, after = value(first(node)), value(node)
    is_alike = (before.is_floating_point() and after.is_floating_point()) or (
        before.is_complex() and after.is_complex()
    )
    return is_alike and before.device == after.device and min(before.itemsize, after.itemsize) > 1


def moved_from(node: Node) -> list[Node]:
    """The tensors whose elements the node only moves or negates. Empty if it does more."""
    if calls(node, operator.getitem):
        return [first(first(node))] if calls(first(node), *SPLITS) else []
    if calls(node, aten.cat, aten.stack):
        return list(first(node))
    if calls(node, aten.complex):
        return list(node.args)  # type: ignore[arg-type]
    if negated := _negation(node):
        return [negated]
    return [first(node)] if is_recast(node) or calls(node, aten.expand, *REGROUPINGS, *ALONG_AXES, *COMPLEX) else []


def _negation(node: Node) -> Node | None:
    negated = (x for x, factor in operands(node, aten.mul) if isinstance(factor, int | float) and factor == -1)
    return first(node) if calls(node, aten.neg) else next(negated, None)


def tail_shape(node: Node, tail: int) -> list[int]:
    shape = value(node).shape
    expect(0 <= tail <= len(shape))
    sizes = [number_of(size) for size in shape[len(shape) - tail :]]
    expect(math.prod(sizes) <= MOST_CHANNELS)
    return sizes


def numbered(shape: Sequence[int], start: int = 0) -> Tensor:
    return torch.arange(start, start + math.prod(shape), device="cpu").view(list(shape))


def channels_of(node: Node, tail: int, elements: Tensor | None = None) -> list[Channel]:
    """Those of these elements, or of all."""
    places = (numbered(tail_shape(node, tail)) if elements is None else elements).flatten().tolist()
    parts = 1 + value(node).is_complex()
    return [Channel(node, tail, parts * place + part) for place in places for part in range(parts)]


def broadcast(operand: Node, shape: Sequence[int]) -> list[Channel]:
    tail = min(len(shape), value(operand).dim())
    return channels_of(operand, tail, numbered(tail_shape(operand, tail)).expand(list(shape)))


def sources(node: Node, tail: int) -> list[Channel]:
    """Where each of the node's channels comes from. The axes before the tail must stay as they are."""
    inputs = moved_from(node)
    expect(bool(inputs) and all(map(is_tensor, inputs)))
    x, shape, leading = inputs[0], tail_shape(node, tail), value(node).dim() - tail
    own_tail = value(x).dim() - leading
    if calls(node, aten.expand):
        return broadcast(x, shape)
    if calls(node, aten.complex):
        return [part for parts in zip(*(broadcast(each, shape) for each in inputs), strict=True) for part in parts]
    if calls(node, operator.getitem, *ALONG_AXES):
        return _by_trial(node, inputs, leading)
    expect(own_tail >= 0 and same_shape(value(x).shape[:leading], value(node).shape[:leading]))
    channels = channels_of(x, own_tail)
    if calls(node, aten.real, aten.imag) and value(x).is_complex():
        return channels[calls(node, aten.imag) :: 2]
    if calls(node, *CONJUGATES) and value(x).is_complex():
        return [each.times(-1 if each.index % 2 else 1) for each in channels]
    return [each.times(-1) for each in channels] if _negation(node) else channels


def _by_trial(node: Node, inputs: list[Node], leading: int) -> list[Channel]:
    """Runs the op on the elements' numbers."""
    move = first(node) if calls(node, operator.getitem) else node
    rank, tail = max(value(x).dim() for x in (node, *inputs)), value(inputs[0]).dim() - leading
    expect(all(axis % rank >= leading for axis in _axes_of(move)))
    expect(all((value(x).dim() - leading, value(x).is_complex()) == (tail, value(node).is_complex()) for x in inputs))
    numbers: dict[Node, Any] = {}
    channels: list[Channel] = []
    parts = 1 + value(node).is_complex()
    for x in dict.fromkeys(inputs):
        numbers[x] = numbered([1] * leading + tail_shape(x, tail), len(channels) // parts)
        channels += channels_of(x, tail)
    expect(not any(is_tensor(x) and x not in numbers for x in move.all_input_nodes))
    args, kwargs = map_arg((move.args, move.kwargs), lambda x: numbers[x] if x in numbers else number_of(x))
    moved = move.target(*args, **kwargs)  # type: ignore[operator]
    places = (moved if move is node else moved[node.args[1]]).flatten().tolist()
    return [channels[parts * place + part] for place in places for part in range(parts)]


def _axes_of(move: Node) -> list[int]:
    if calls(move, *PERMUTATIONS):
        return [axis for axis, source in enumerate(permutation(move)) if axis != source]
    named = arguments(move)
    axes = named.get("dim", named.get("dims"))
    return [axes] if isinstance(axes, int) else list(axes or range(value(move).dim()))  # with none, `roll` takes all
