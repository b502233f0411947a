"""Softmax attention, built in or written out, with its masks and its repeated K and V heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fusedops.internals.graphs import SAFE_SOFTMAX
from fusedops.ops.attention.calls import DifferentiableAttentionCall
from fusedops.patterns.attention.emit import attend
from fusedops.patterns.attention.products import PRODUCTS, Factor, Product
from fusedops.patterns.attention.scores import Scores
from fusedops.patterns.attention.sinks import Sink
from fusedops.patterns.attention.steps import path_to_product, read_steps, regroups
from fusedops.patterns.attention.zeroing import is_zeroing, take_in_zeroing
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.guards import assuming_only_settings
from fusedops.patterns.graph.nodes import (
    PERMUTATIONS,
    RESHAPES,
    arguments,
    aten,
    before_widening,
    calls,
    dropout_rate,
    first,
    is_cast,
    is_last_axis,
    is_tensor,
    number,
    number_of,
    results_of,
    same,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.graph.writes import has_dropout
from fusedops.refusal import NoMatch, Refusal, expect, require

RETURNED = Refusal("the attention weights are returned", "drop output_attentions, or pass need_weights=False")
READ_ELSEWHERE = Refusal("the attention weights or scores are read elsewhere too")


def fuse_builtin(edit: Edit, node: Node) -> None:
    """scaled_dot_product_attention(q, repeat(k), repeat(v), mask)  ->  attention(q, k, v, band, plan(mask))"""
    named = arguments(node)
    require(named["scale"] is None or number(named["scale"]) is not None, "its scale depends on the data")
    require(isinstance(named["is_causal"], bool), "whether it is causal depends on the inputs")
    edit.start(node)

    scores = Scores(edit, scale=number(named["scale"]), empty_row=0.0, dropout=dropout_rate(named["dropout_p"]))
    if named["is_causal"]:
        scores.visibility.limit(highest=0)
    mask = named["attn_mask"]
    if mask is not None and value(mask).dtype == torch.bool:
        scores.visibility.restrict(mask)
    elif mask is not None:
        narrows = value(node).device.type in node.meta["autocast"]  # autocast casts the mask too
        scores.add(mask, rounded_to=value(node).dtype if narrows else None)
    edit.replace({node: attend(edit, named["query"], named["key"], named["value"], scores, value(node).dtype)})


def fuse_registered(edit: Edit, node: Node) -> None:
    """_differentiable_attention(q, k, v, mask)  ->  attention(q, k, v, band, plan(mask))

    `attn_implementation="fusedops"` gives this. Its mask is then split and shared, and its padding can be skipped.
    """
    call = DifferentiableAttentionCall.of(node)
    band, y = (call.lowest_offset, call.highest_offset), expect(dict(results_of(node)).get(0))
    understood = (
        "q",
        "k",
        "v",
        "scale",
        "softcap",
        "dropout_p",
        "sinks",
        "mask",
        "bias",
        "lowest_offset",
        "highest_offset",
    )
    expect(call.has_only(*understood) and not any(isinstance(end, Node) for end in band))
    scale, softcap = number(call.scale), number(call.softcap)
    expect(softcap is not None and (call.scale is None or scale is not None))
    edit.start(y)

    scores = Scores(edit, scale, softcap or 0.0, empty_row=0.0, dropout=dropout_rate(call.dropout_p), sinks=call.sinks)
    scores.visibility.limit(*band)
    for operand in filter(None, (call.bias, call.mask)):
        if value(operand).dtype == torch.bool:
            scores.visibility.restrict(operand)
        else:
            scores.add(operand)
    edit.replace({y: attend(edit, call.q, call.k, call.v, scores, value(y).dtype)})
    edit.erase(list(node.users))  # which picked out the absent log-sum-exp


def fuse_written_out(edit: Edit, softmax: Node) -> None:
    """softmax(mask(scale * q @ k.mT) + bias) @ v  ->  attention(q, k, v, scale, band, plan(mask), bias)"""
    sink = Sink.around(softmax)
    path = path_to_product(sink.scores if sink else first(softmax))
    weights, y = _weighted_sum(sink.end if sink else softmax)
    scoring, weighing = Product.of(path[0]), Product.of(y)
    require(is_last_axis(softmax.args[1], softmax), "its softmax is not over the keys")
    dropouts = [arguments(node) for node in weights if has_dropout(node)]
    require(len(dropouts) <= 1, "its weights pass through dropout twice")
    zeroings = [*filter(is_zeroing, weights)]
    expect(len(zeroings) <= 1)

    expect(len(scoring.letters) >= 2)
    *leading, query, key = list(scoring.letters)
    keys, queries = scoring.factors(key)
    expect(scoring.factors(query)[0] is queries)
    head_size = value(queries.node).shape[queries.letters.index(scoring.summed)]
    with assuming_only_settings(head_size):
        (queries, q_factor), (keys, k_factor) = queries.bare(scaled=True), keys.bare(scaled=True)
    own, values = sorted((weighing.left, weighing.right), key=lambda factor: not factor.seen_as(weights[-1]))
    weighed = expect(own.seen_as(weights[-1]))
    *outer, row, summed = list(weighed.letters)
    channel = "".join(set(weighing.letters) - set(weighed.letters))
    expect(summed == weighing.summed and len(channel) == 1 and row not in values.letters)

    in_order = weighing.letters == "".join([*outer, row, channel]) and value(y).dim() == value(softmax).dim()
    may_gate = in_order and not sink and not calls(path[-1], aten.sub)  # the row's maximum would shift the gate
    gate = Sink.gating(y, before_widening(path[-1])) if may_gate else None
    last = gate.end if gate else y

    edit.start(last)
    q = queries.arranged(edit, "".join([*leading, query, scoring.summed]))
    k = keys.arranged(edit, "".join([*leading, key, scoring.summed]))
    v = values.bare(scaled=False)[0].arranged(edit, "".join([*outer, summed, channel]))
    regrouped = _regrouper(edit, [*path, *weights])
    scores = read_steps(edit, path, regrouped, head_size)
    scores.scale = (scores.scale or 0.0) * q_factor * k_factor
    scores.dropout = dropout_rate(dropouts[0]["p"]) if dropouts else 0.0
    scores.sinks = each.by_head(edit) if (each := sink or gate) else None
    if gate:
        scores.check_gated_sinks()
    if calls(softmax, SAFE_SOFTMAX):
        expect(scores.sinks is None)
        scores.empty_row = 0.0
    dtype = value(y).dtype
    narrow = dtype == value(path[0]).dtype or dtype == value(q).dtype == value(k).dtype
    require(narrow, "its q and k have a wider type than its values")
    q, k, v = regrouped(q, path[0]), regrouped(k, path[0]), regrouped(v, weights[-1])
    for scaling, factor in scores.query_scalings:
        q = edit.emit(scaling, q, factor)
    empty = None
    for step in zeroings:
        v, empty = take_in_zeroing(scores, regrouped(step.args[1], step), v)

    result = attend(edit, q, k, v, scores, dtype)
    result = edit.emit(aten.masked_fill.Scalar, result, empty, 0) if empty else result
    if value(result).dim() > value(y).dim():
        result = edit.emit(aten.flatten.using_ints, result, 0, 1)
    result = Factor(result, "".join([*outer, row, channel])).arranged(edit, weighing.letters)
    edit.replace({last: result}, [path[0]], RETURNED if _is_returned(softmax) else READ_ELSEWHERE)


def _weighted_sum(node: Node) -> tuple[list[Node], Node]:
    """The weights, through the casts, reshapes, dropouts and masks after the softmax, and the product with V.

    The product may read them transposed, as in `v @ weights.mT`.
    """
    for user in node.users:
        reader = sole_user(user) if calls(user, *PERMUTATIONS) else user
        if reader and calls(reader, *PRODUCTS) and not calls(reader, aten.baddbmm):
            return [node], reader
        if (is_cast(user) or regroups(user) or calls(user, aten.dropout) or is_zeroing(user)) and first(user) is node:
            try:
                steps, product = _weighted_sum(user)
                return [node, *steps], product
            except NoMatch:
                continue
    raise NoMatch


def _is_returned(node: Node) -> bool:
    onward = (user for user in node.users if is_cast(user) or calls(user, aten.mean, aten.slice, *RESHAPES))
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, onward))


def _regrouper(edit: Edit, steps: list[Node]) -> Callable[[Any, Node], Any]:
    """Gives a function that brings an operand to [batch, heads], from [batch * heads] or [images, windows, heads]."""
    shapes = [value(step).shape for step in steps]
    usual = shapes[0]
    if len(usual) == 4 and len(shapes[-1]) == 4 and any(len(shape) == 5 for shape in shapes):
        fits = (same_shape(shape[-3:], usual[-3:]) and len(shape) in (4, 5) for shape in shapes)
        require(all(fits), "its scores are regrouped in more than one way")
        return partial(_without_windows, edit)
    widest = max(shapes, key=len)
    mixed = {len(shape) for shape in shapes} == {3, 4}
    alike = all(same_shape(shape, widest) or (mixed and len(shape) == 3) for shape in shapes)
    require(alike or not any(map(regroups, steps)), "its scores are regrouped in more than one way")

    def regrouped(operand: Any, step: Node) -> Any:
        if not (mixed and alike and value(step).dim() == 3 and is_tensor(operand) and value(operand).dim() == 3):
            return operand
        sizes = [1, 1] if same(value(operand).shape[0], 1) else [-1, number_of(widest[1])]
        return edit.emit_once(aten.unflatten.int, operand, 0, sizes)

    return regrouped


def _without_windows(edit: Edit, operand: Any, step: Node) -> Any:
    """For a step that sees the batch as [images, windows], to give each window its own mask."""
    if value(step).dim() == 4 or not is_tensor(operand) or value(operand).dim() <= 3:
        return operand
    sizes = edit.shape(value(step).shape[:2])
    require(-1 not in sizes, "its number of windows cannot be worked out from the graph's inputs")
    return edit.emit_once(
        aten.flatten.using_ints, edit.emit_once(aten.expand.default, operand, [*sizes, -1, -1, -1]), 0, 1
    )


PATTERNS = {
    aten.scaled_dot_product_attention.default: fuse_builtin,
    aten.softmax.int: fuse_written_out,
    SAFE_SOFTMAX.default: fuse_written_out,
    DifferentiableAttentionCall.overload: fuse_registered,
}
