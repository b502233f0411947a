"""Reads each channel of a tensor as a sum of products, and finds whether those turn pairs of one tensor's channels."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusedops.patterns.graph.guards import tentative_guards
from fusedops.patterns.graph.nodes import arguments, aten, calls, first, hint, is_last_axis, is_tensor, value
from fusedops.patterns.rotary.channels import Channel, broadcast, channels_of, moved_from, numbered, sources, tail_shape
from fusedops.refusal import NoMatch, expect

DEPTH = 8  # ops from the result back to a product
MOST_READINGS = 16  # of which factor of each product is the table


class Term(NamedTuple):
    product: Node
    factors: tuple[Channel, Channel]

    def times(self, sign: int) -> "Term":
        return Term(self.product, (self.factors[0].times(sign), self.factors[1]))


Sums = list[list[Term]]  # for each channel


@dataclass(frozen=True)
class Turn:
    """A pair (a, b) of x becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b). Later channels pass through."""

    x: Node
    interleaved: bool
    cos: tuple[Channel, ...]  # for each channel that is turned
    sin: tuple[Channel, ...]
    products: frozenset[Node]
    steps: frozenset[Node]  # every node between x or the tables and the result
    parts_pairs: bool = False  # neighbours are read, and the results lie half a head apart, as in DeepSeek


def turn_at(y: Node) -> Turn:
    pieces, passed = [y], []
    if calls(y, aten.cat) and is_last_axis(arguments(y)["dim"], y):
        pieces = list(first(y))
        passed = [] if _is_sum_of_products(pieces[-1]) else [pieces.pop()]
    expect(bool(pieces) and all(map(_is_sum_of_products, pieces)) and not value(y).is_complex())
    steps = {y}
    sums = [terms for piece in pieces for terms in _sums(piece, 1, steps)]
    expect(bool(sums) and len(sums) % 2 == 0 and all(len(terms) == 2 for terms in sums))
    rest = [channel for piece in passed for channel in channels_of(piece, 1)]
    for sides in _readings(sums):
        with suppress(NoMatch), tentative_guards():
            return _turn(sums, sides, rest, set(steps))
    raise NoMatch


def _is_sum_of_products(node: object, depth: int = DEPTH) -> bool:
    """By the kinds of its ops alone, which turns most nodes down at once."""
    if not is_tensor(node) or not depth:
        return False
    if inputs := moved_from(node) or _addends(node):
        return all(_is_sum_of_products(each, depth - 1) for each in inputs)
    return calls(node, aten.mul, aten.matmul) and all(is_tensor(x) and value(x).dim() > 0 for x in node.args)


def _addends(node: Node) -> list[Any]:
    count = 2 if calls(node, aten.add, aten.sub) else 1 if calls(node, aten.addcmul, aten.sum) else 0
    return list(node.args[:count])


def _sums(node: Node, tail: int, steps: set[Node]) -> Sums:
    steps.add(node)
    shape = tail_shape(node, tail)
    if moved_from(node):
        return _sums_at(sources(node, tail), steps)
    if calls(node, aten.matmul):
        return _matrix_products(node, shape)
    if calls(node, aten.mul):
        return _products(node, *node.args, shape)  # type: ignore[arg-type, call-arg]
    expect(all(value(x).is_complex() == value(node).is_complex() for x in _addends(node)))
    if calls(node, aten.sum):
        return _reduced(node, tail, steps)
    named = arguments(node)
    sign = named["value" if calls(node, aten.addcmul) else "alpha"]
    expect(isinstance(sign, int | float) and abs(sign) == 1)
    left = _sums_at(broadcast(first(node), shape), steps)
    if calls(node, aten.addcmul):
        right = _products(node, named["tensor1"], named["tensor2"], shape)
    else:
        right = _sums_at(broadcast(named["other"], shape), steps)
    sign = -int(sign) if calls(node, aten.sub) else int(sign)
    return [own + [term.times(sign) for term in other] for own, other in zip(left, right, strict=True)]


def _sums_at(channels: list[Channel], steps: set[Node]) -> Sums:
    found = {place: _sums(*place, steps) for place in dict.fromkeys(each[:2] for each in channels)}
    return [[term.times(each.sign) for term in found[each[:2]][each.index]] for each in channels]


def _products(node: Node, left: Node, right: Node, shape: list[int]) -> Sums:
    expect(value(left).is_complex() == value(right).is_complex() == value(node).is_complex())
    a, b = broadcast(left, shape), broadcast(right, shape)
    if not value(node).is_complex():
        return [[Term(node, factors)] for factors in zip(a, b, strict=True)]
    sums = []
    for re, im in zip(range(0, len(a), 2), range(1, len(a), 2), strict=True):
        sums.append([Term(node, (a[re], b[re])), Term(node, (a[im], b[im])).times(-1)])
        sums.append([Term(node, (a[re], b[im])), Term(node, (a[im], b[re]))])
    return sums


def _matrix_products(node: Node, shape: list[int]) -> Sums:
    """Over a depth of two."""
    left, right = node.all_input_nodes[0], node.all_input_nodes[-1]
    expect(min(len(shape), value(left).dim(), value(right).dim()) >= 2 and not value(node).is_complex())
    expect(hint(value(left).shape[-1]) == 2)
    tails = [min(len(shape), value(x).dim()) for x in (left, right)]
    rows, columns = (numbered(tail_shape(x, tail)) for x, tail in zip((left, right), tails, strict=True))
    rows, columns = torch.broadcast_tensors(rows.unsqueeze(-2), columns.mT.unsqueeze(-3))
    factors = zip(channels_of(left, tails[0], rows), channels_of(right, tails[1], columns), strict=True)
    terms = [Term(node, each) for each in factors]
    return [terms[start : start + 2] for start in range(0, len(terms), 2)]


def _reduced(node: Node, tail: int, steps: set[Node]) -> Sums:
    x, axes, leading = first(node), arguments(node).get("dim") or [], value(node).dim() - tail
    expect(len(axes) == 1 and axes[0] % value(x).dim() >= leading)
    expect(hint(value(x).shape[axes[0]]) == 2 and value(node).is_floating_point())
    own_tail, axis = value(x).dim() - leading, axes[0] % value(x).dim() - leading
    sums, pairs = _sums(x, own_tail, steps), numbered(tail_shape(x, own_tail)).movedim(axis, -1).reshape(-1, 2)
    return [sums[a] + sums[b] for a, b in pairs.tolist()]


def _readings(sums: Sums) -> Iterator[dict[Node, int]]:
    """For each product, which factor is x. That is the one with more rows, or either where they have as many."""

    def rows(factor: Channel) -> float:
        shape = value(factor.node).shape
        return math.prod(map(hint, shape[: len(shape) - factor.tail]))

    factors = {term.product: term.factors for terms in sums for term in terms}  # one channel's stand for all
    sizes = {product: list(map(rows, both)) for product, both in factors.items()}
    choices = ([side for side in (0, 1) if both[side] == max(both)] for both in sizes.values())
    for sides in itertools.islice(itertools.product(*choices), MOST_READINGS):
        yield dict(zip(sizes, sides, strict=True))


def _turn(sums: Sums, sides: dict[Node, int], rest: list[Channel], steps: set[Node]) -> Turn:
    terms = [term for each in sums for term in each]
    read = _at_one_tensor([term.factors[sides[term.product]] for term in terms] + rest, steps)
    x, width = read[0].node, len(sums)
    expect(read[len(terms) :] == channels_of(x, 1)[width:])
    tables = (term.factors[1 - sides[term.product]].times(each.sign) for term, each in zip(terms, read, strict=False))
    factors = [(each.index, table) for each, table in zip(read, tables, strict=False)]
    by_channel = [dict(factors[2 * channel : 2 * channel + 2]) for channel in range(width)]

    halves, neighbours = [(i + width // 2) % width for i in range(width)], [i ^ 1 for i in range(width)]
    parted = [by_channel[i // 2 + i % 2 * width // 2] for i in range(width)]
    for partners, found in [(halves, by_channel), (neighbours, by_channel)] + [(neighbours, parted)] * (not rest):
        if all(found[own].keys() == {own, other} for own, other in enumerate(partners)):
            cos = tuple(found[own][own] for own in range(width))
            sin = tuple(found[own][other].times(1 if other < own else -1) for own, other in enumerate(partners))
            return Turn(x, partners is not halves, cos, sin, frozenset(sides), frozenset(steps), found is parted)
    raise NoMatch


def _at_one_tensor(channels: list[Channel], steps: set[Node]) -> list[Channel]:
    """Follows them back no further than the first tensor that has them all along its last axis."""
    while True:
        places = dict.fromkeys(each[:2] for each in channels)
        node, tail = latest = max(places)
        if len(places) == 1 and tail == 1 and not value(node).is_complex():
            return channels
        steps.add(node)
        before = sources(node, tail)
        channels = [before[each.index].times(each.sign) if each[:2] == latest else each for each in channels]
