"""Finds the padding mask from the way it reaches attention."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fusedops.ops.attention.calls import AttentionCall, PlanCall
from fusedops.patterns.attention.masks import NOT, Affine, Visibility, affine
from fusedops.patterns.attention.scores import before_showing_empty_rows, is_moderate
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    CASTS,
    arguments,
    aten,
    calls,
    first,
    is_written,
    number,
    same,
    same_shape,
    value,
)
from fusedops.patterns.graph.per_row import REGROUPINGS, shape_of
from fusedops.patterns.padding.axes import Axes, Batch
from fusedops.patterns.padding.origin import attends_to_itself
from fusedops.refusal import Refusal, require

# An additive mask marks padding from HIDING_BIAS down: BERT's own -10000 counts, in every type. Such a key has no
# weight beside one above SHOWING_BIAS.
HIDING_BIAS, SHOWING_BIAS = -9000.0, -1000.0

Band = tuple[int | None, int | None]  # the lowest and the highest `key - query`


@dataclass(frozen=True)
class Flags:
    """A truth value a token: whether `source`, which holds [batch, length] entries in order, is zero or not."""

    source: Node
    nonzero: bool
    is_bias: bool = False  # then it is whether `source` is above HIDING_BIAS

    @staticmethod
    def of(node: Node, axes: Axes, batch: Batch, nonzero: bool = True) -> "Flags | None":
        """Goes back towards the graph's input, so that two spellings of one mask come out equal."""
        if is_written(node) or not batch.spans(node, axes):
            return None
        earlier = None
        if calls(node, *NOT, aten.eq, aten.ne) and _only_tests_for_zero(node):
            earlier = Flags.of(first(node), axes, batch, nonzero == calls(node, aten.ne))
        elif calls(node, aten.expand, *REGROUPINGS) or (calls(node, *CASTS) and _keeps_zeros_apart(node)):
            inner = (batch.operand_axes(node, axes) or {}).get(first(node))
            earlier = Flags.of(first(node), inner, batch, nonzero) if inner else None
        elif calls(node, aten.index) and _indexes_in_order(node, axes):
            earlier = Flags.of(first(node), (-2, -1)[-len(axes) :], batch, nonzero)
        whole = list(axes) == sorted(axes) and same(math.prod(shape_of(node)), batch.samples * batch.length)
        return earlier or (Flags(node, nonzero) if whole else None)

    def emit(self, edit: Edit, sizes: list[Any], above: float = HIDING_BIAS) -> Node:
        """As a boolean tensor of these sizes."""
        source = edit.emit(aten.reshape.default, self.source, sizes)
        if self.is_bias:
            return edit.emit(aten.logical_not.default, edit.emit(aten.le.Scalar, source, above))
        return edit.emit(aten.ne.Scalar if self.nonzero else aten.eq.Scalar, source, 0)


def _only_tests_for_zero(node: Node) -> bool:
    return number(node.args[1]) == 0 if calls(node, aten.eq, aten.ne) else value(first(node)).dtype == torch.bool


def _keeps_zeros_apart(cast: Node) -> bool:
    before, after = value(first(cast)), value(cast)
    exact = after.dtype == torch.bool or (after.is_floating_point() and not before.is_floating_point())
    return before.device == after.device and (exact or before.dtype == torch.bool or after.dtype == torch.float32)


def _indexes_in_order(node: Node, axes: Axes) -> bool:
    """mask[arange(batch), arange(length)], with the indices spread over the result's axes."""
    wanted = [Affine(0)] * (2 - len(axes)) + [Affine(0, {axis: 1}) for axis in axes]
    return value(first(node)).dim() == 2 and [index and affine(index) for index in arguments(node)["indices"]] == wanted


def attention_at(node: Node) -> AttentionCall:
    """Every part of skip_padding reads an attention through this, so each must know what these arguments mean."""
    call = AttentionCall.of(node)
    call.require_only(
        *("q", "k", "v", "scale", "softcap", "lowest_offset", "highest_offset", "plan_bits", "plan_blocks"),
        *("bias", "second_bias", "empty_rows", "dropout_p", "sinks"),
    )
    is_usual = call.empty_rows is None or calls(call.empty_rows, aten.mean, aten.full_like)
    require(is_usual, "an attention has its own result for queries with no key", at=node)
    return call


def planned_mask(attention: AttentionCall) -> Node | None:
    parts: tuple[Any, Any] = attention.plan_bits, attention.plan_blocks
    bits, blocks = parts
    if bits is None and blocks is None:
        return None
    is_planned_here = all(calls(x, operator.getitem) and calls(first(x), PlanCall.op) for x in parts)
    require(is_planned_here and first(bits) is first(blocks), "an attention's mask is planned outside the graph")
    plan = PlanCall.of(first(bits))
    plan.require_only("mask")
    return plan.mask


@dataclass(frozen=True)
class KeyMask:
    """The part of an attention's masks that hides keys by sample alone."""

    batch: Batch
    flags: Flags  # true at the real tokens
    band: Band
    is_finite: bool  # then a query that sees no real key reads the padded ones
    stands_alone: bool  # nothing else hides a key within the band


def key_mask(attention: Node) -> KeyMask | None:
    call = attention_at(attention)
    samples, _, length, _ = value(call.k).shape
    batch = Batch(samples, length)
    axes = tuple(axis + (axis == -2) for axis in batch.heads_axes())

    def is_by_key(node: Node) -> bool:
        return same_shape([1, 1, 1, 1, *value(node).shape][-4:], [samples, 1, 1, length])

    seen, mask = Visibility(call.lowest_offset, call.highest_offset), planned_mask(call)
    filled = mask and before_showing_empty_rows(mask)
    if mask:
        seen.restrict(filled or mask)
    band = seen.lowest, seen.highest
    for term, truth in seen.terms:
        if is_by_key(term) and (flags := Flags.of(term, axes, batch, truth)):
            is_finite = bool(filled) or calls(call.empty_rows, aten.mean)
            return KeyMask(batch, flags, band, is_finite, stands_alone=len(seen.terms) == 1)
    for bias, other in itertools.permutations((call.bias, call.second_bias)):
        if bias and is_by_key(bias) and not is_written(bias):
            stands_alone = not seen.terms and (other is None or is_moderate(other))
            return KeyMask(batch, Flags(bias, True, is_bias=True), band, True, stands_alone)
    return None


def find_padding(graph: Graph) -> dict[Node, KeyMask]:
    """The self-attentions that have the commonest padding. Each mask costs a read from the GPU, so one is taken."""
    attentions = graph.find_nodes(op="call_function", target=AttentionCall.overload)
    require(bool(attentions), "none of its attention is fused")
    groups: dict[Any, dict[Node, KeyMask]] = defaultdict(dict)
    for node in attentions:
        if (mask := key_mask(node)) and attends_to_itself(attention_at(node), mask.batch):
            groups[mask.flags, str(mask.batch)][node] = mask
    require(
        bool(groups),
        "no self-attention in it has a padding mask",
        "compile the whole model, and pass it a [batch, length] attention_mask and no static or filled cache",
    )
    return max(groups.values(), key=len)


def band_under_finite_fills(masks: Mapping[Node, KeyMask]) -> Band | None:
    """The band in which a query must have a real key, or it reads padded ones. None if no fill is finite."""
    finite = {node: mask for node, mask in masks.items() if mask.is_finite}
    narrowest = Visibility()
    for node, mask in finite.items():
        lowest, highest = mask.band
        if not mask.stands_alone or not (lowest or 0) <= 0 <= (highest or 0):
            reason = "a real token may see no key, and then reads the padded ones"
            raise Refusal(reason, "use a boolean mask, as sdpa does", node)
        narrowest.limit(lowest, highest)
    return (narrowest.lowest, narrowest.highest) if finite else None
