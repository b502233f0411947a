"""Finds the padding mask from the way it reaches attention."""

import math
import operator
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fusedops.ops.registry import ops
from fusedops.patterns.masks import NOT, Affine, Visibility, affine
from fusedops.patterns.nodes import (
    CASTS,
    RESHAPES,
    arguments,
    aten,
    calls,
    first,
    is_cast,
    is_written,
    number,
    same,
    same_shape,
    value,
)
from fusedops.patterns.padding.axes import REGROUPINGS, Axes, Batch, has_tensors, is_empty, shape_of
from fusedops.patterns.refusal import require

# An additive mask hides a key from here down: BERT's own -10000 counts, in every type.
HIDING_BIAS = -9000.0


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


def inputs_behind(node: Node) -> set[Node]:
    """The graph's tensor inputs whose values the node depends on."""
    pending, seen = [node], {node}
    while pending:
        fresh = {operand for operand in pending.pop().all_input_nodes if has_tensors(operand)} - seen
        pending += fresh
        seen |= fresh
    return {each for each in seen if each.op in ("placeholder", "get_attr")}


def planned_mask(attention: Node) -> Node | None:
    bits = arguments(attention)["plan_bits"]
    return bits and first(first(bits))


def mask_terms(attention: Node) -> list[tuple[Node, bool]]:
    seen = Visibility()
    if mask := planned_mask(attention):
        seen.restrict(mask)
    return seen.terms


def key_padding(attention: Node) -> tuple[Batch, Flags] | None:
    """The part of an attention's masks that hides keys by sample alone: true at the real tokens."""
    named = arguments(attention)
    samples, _, length, _ = value(named["k"]).shape
    batch = Batch(samples, length)
    axes = tuple(axis + (axis == -2) for axis in batch.heads_axes())

    def is_by_key(node: Node | None) -> bool:
        shape = [1] * 4 + list(value(node).shape) if node else []
        return bool(node) and same_shape(shape[-4:], [samples, 1, 1, length])

    for term, truth in mask_terms(attention):
        if is_by_key(term) and (flags := Flags.of(term, axes, batch, truth)):
            return batch, flags
    for bias in (named["bias"], named["second_bias"]):
        if is_by_key(bias) and not is_written(bias):
            return batch, Flags(bias, True, is_bias=True)
    return None


def find_padding(graph: Graph) -> tuple[Batch, Flags, list[Node]]:
    """The padding that most self-attentions have, and those. Each mask costs a read from the GPU, so one is taken."""
    attentions = graph.find_nodes(op="call_function", target=ops._attention.default)
    require(bool(attentions), "none of its attention is fused")
    padded = {node: found for node in attentions if (found := key_padding(node))}
    own = {node: found for node, found in padded.items() if _attends_to_itself(node)}
    require(
        bool(own),
        "no self-attention in it has a padding mask",
        "compile the whole model, and pass it a [batch, length] attention_mask and no static or filled cache",
    )
    [(flags, _)] = Counter(flags for _, flags in own.values()).most_common(1)
    chosen = [node for node, (_, its) in own.items() if its == flags]
    return own[chosen[0]][0], flags, chosen


def _attends_to_itself(attention: Node) -> bool:
    """Equal lengths do not show that: the queries of a cross-attention are other tokens, with no padding to skip."""
    q, k = (arguments(attention)[name] for name in "qk")
    return same(shape_of(q)[2], shape_of(k)[2]) and bool(_projected_from(q) & _projected_from(k))


def _projected_from(node: Any) -> set[Any]:
    """The inputs of the nearest products behind q or k, along its first operands. None stands for a graph input."""
    if not isinstance(node, Node) or not node.all_input_nodes:
        return {None}
    if calls(node, aten.linear, aten.matmul, aten.mm, aten.addmm, ops._linear, ops._sibling_linear):
        x = node.args[1 if calls(node, aten.addmm) else 0]
        while is_cast(x) or calls(x, *RESHAPES):
            x = first(x)
        return {x}
    if calls(node, operator.getitem) and calls(first(node), ops._rotary):
        return _projected_from(first(node).args[node.args[1]])
    operands = node.all_input_nodes[: 2 if calls(node, aten.add, aten.cat) else 1]
    return set().union(
        *(_projected_from(operand) for operand in operands if has_tensors(operand) and not is_empty(operand))
    )
