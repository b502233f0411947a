"""Reads what a graph does to attention's scores between `q @ k.mT` and the softmax."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fusedops.patterns.attention.products import PRODUCTS
from fusedops.patterns.attention.scores import LOW_FILL, Scores, is_half_min, is_moderate, read_choice
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.guards import assuming_only_settings
from fusedops.patterns.graph.nodes import (
    FLOATS,
    RESHAPES,
    arguments,
    aten,
    calls,
    first,
    is_cast,
    is_last_axis,
    is_plain,
    is_tensor,
    number,
    operands,
    same_shape,
    value,
)
from fusedops.refusal import NoMatch, require

MAX_STEPS = 12


def is_row_maximum(node: Any, scores: Node) -> bool:
    """Whether the node is each row's largest score. Subtracting that does not change a softmax."""
    node = first(node) if calls(node, aten.detach) else node
    if calls(node, operator.getitem) and node.args[1] == 0 and calls(first(node), aten.max):
        node = first(node)
    if not calls(node, aten.amax, aten.max) or first(node) is not scores:
        return False
    return is_last_axis(arguments(node).get("dim"), scores) and arguments(node)["keepdim"]


def regroups(node: Node) -> bool:
    """A reshape that leaves the queries and the keys alone, as between [batch, heads] and [batch * heads]."""
    return calls(node, *RESHAPES) and same_shape(value(node).shape[-2:], value(first(node)).shape[-2:])


def _is_floor(node: Node) -> bool:
    is_maximum = node.target is aten.max.other or calls(node, aten.maximum, aten.clamp_min)
    return is_maximum and number(node.args[1]) is not None


def path_to_product(node: Any, budget: int = MAX_STEPS) -> list[Node]:
    """The nodes from a matrix product to `node`, through the steps that scores take."""
    if calls(node, *PRODUCTS):
        return [node]
    if not is_tensor(node) or budget == 0:
        raise NoMatch
    sources: list[Any] = []
    if calls(node, aten.add, aten.mul):
        sources = [source for source, _ in operands(node, aten.add, aten.mul)]
    elif (
        is_cast(node)
        or regroups(node)
        or calls(node, aten.tanh)
        or _is_floor(node)
        or (calls(node, aten.div, aten.sub) and is_plain(node))
    ):
        sources = [first(node)]
    elif choice := read_choice(node):
        sources = [choice[0]]
    for source in sources:
        try:
            return [*path_to_product(source, budget - 1), node]
        except NoMatch:
            continue
    raise NoMatch


def _scales_queries(factor: Any, in_half: bool) -> bool:
    """In fp16, q times a tensor could overflow where the scaled scores do not."""
    if not is_tensor(factor):
        return isinstance(factor, Node)  # a Python number that changes from call to call
    return same_shape(value(factor).shape[-1:] or [1], [1]) and not in_half


def read_steps(edit: Edit, path: list[Node], regrouped: Callable[[Any, Node], Any], head_size: Any) -> Scores:
    """Folds the steps into `softcap * tanh(scale * product / softcap)`, then biases and masks.

    `regrouped` brings an operand of a step to the axes that the attention as a whole has.
    """
    scores, factor, inside_tanh = Scores(edit), 1.0, None
    if calls(path[0], aten.baddbmm):
        named = arguments(path[0])
        factor, beta = number(named["alpha"]) or 0.0, number(named["beta"])
        require(factor != 0 and beta in (0, 1), "its baddbmm scales the bias, or drops the product")
        scores.add(regrouped(named["self"], path[0]) if beta else 0)
    for before, node in itertools.pairwise(path):
        other: Any = next((x for x in node.args[:2] if x is not before), None)
        in_half = value(node).dtype == torch.float16
        grows = not regroups(node) and not same_shape(value(node).shape, value(before).shape)
        require(not grows, "a mask or a bias is larger than its scores")
        if value(node).dtype.itemsize <= value(before).dtype.itemsize and value(node).dtype != value(before).dtype:
            reason = "its scores are narrowed after a mask or a bias, which can turn a finite fill into -inf"
            require(all(map(is_moderate, scores.steps)), reason)
        is_early = not scores.steps and inside_tanh is None  # so a factor that may change can scale q instead
        with assuming_only_settings(head_size, once=is_early):
            constant = number(other) if calls(node, aten.mul, aten.div) else None
        if calls(node, aten.tanh):
            require(not scores.steps, "its scores are capped after a mask or a bias")
            require(inside_tanh is None, "its scores pass through tanh twice")
            factor, inside_tanh = 1.0, factor
        elif constant:
            constant = constant if calls(node, aten.mul) else 1 / constant
            scores.scale_steps(constant)
            factor *= constant
        elif calls(node, aten.mul, aten.div):
            require(
                is_early and _scales_queries(other, in_half), "its scores are scaled by something other than a constant"
            )
            scores.query_scalings.append((node.target, regrouped(other, node)))
        elif _is_floor(node):
            scores.check_floor(number(other))
        elif calls(node, aten.add):
            scores.add(regrouped(other, node), in_half)
        elif calls(node, aten.sub) and not (node is path[-1] and is_row_maximum(other, before)):
            require(
                is_tensor(other) and value(other).dtype in FLOATS, "a constant or an integer is taken from its scores"
            )
            scores.add(edit.emit_once(aten.neg.default, regrouped(other, node)))
        elif choice := read_choice(node):
            hiding = choice[1]
            hides = hiding.fill <= LOW_FILL or (in_half and is_half_min(hiding))
            require(hides, f"its mask fills with {hiding.fill:g}", "fill with -inf")
            scores.steps.append(replace(hiding, mask=regrouped(hiding.mask, node)))
    require(inside_tanh is None or factor > 0, "its softcap is negative")
    scores.scale, scores.softcap = (factor, 0.0) if inside_tanh is None else (inside_tanh * factor, factor)
    return scores
