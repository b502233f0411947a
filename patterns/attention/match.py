"""Softmax attention, built in or written out, with its masks and its repeated K and V heads."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.ops.attention.calls import AttentionCall, PlanCall
from fusedops.ops.library import native
from fusedops.patterns.attention.broadcasts import computed_unexpanded, unexpanded
from fusedops.patterns.attention.masks import Visibility
from fusedops.patterns.attention.products import PRODUCTS, Factor, Product
from fusedops.patterns.attention.scores import LOW_ADDEND, Scores, path_to_product, read_steps, regroups
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.guards import assuming_only_settings
from fusedops.patterns.graph.nodes import (
    RESHAPES,
    arguments,
    aten,
    calls,
    dropout_rate,
    first,
    hint,
    is_cast,
    is_last_axis,
    is_tensor,
    number,
    number_of,
    same,
    same_shape,
    value,
)
from fusedops.patterns.graph.writes import has_dropout
from fusedops.refusal import NoMatch, Refusal, expect, require, require_within_limits

HALF_GAP = 60000.0  # between a bias of 0 and fp16's lowest number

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
    edit.replace({node: _attend(edit, named["query"], named["key"], named["value"], scores, value(node).dtype)})


def fuse_written_out(edit: Edit, softmax: Node) -> None:
    """softmax(mask(scale * q @ k.mT) + bias) @ v  ->  attention(q, k, v, scale, band, plan(mask), bias)"""
    path = path_to_product(first(softmax))
    weights, y = _weighted_sum(softmax)
    scoring, weighing = Product.of(path[0]), Product.of(y)
    require(is_last_axis(softmax.args[1], softmax), "its softmax is not over the keys")
    dropouts = [arguments(node) for node in weights if has_dropout(node)]
    require(len(dropouts) <= 1, "its weights pass through dropout twice")

    expect(len(scoring.letters) >= 2)
    *leading, query, key = list(scoring.letters)
    keys, queries = scoring.factors(key)
    expect(scoring.factors(query)[0] is queries)
    head_size = value(queries.node).shape[queries.letters.index(scoring.summed)]
    with assuming_only_settings(head_size):
        (queries, q_factor), (keys, k_factor) = queries.bare(scaled=True), keys.bare(scaled=True)
    weighed, values = sorted((weighing.left, weighing.right), key=lambda factor: factor.node is not weights[-1])
    *outer, row, summed = list(weighed.letters)
    channel = "".join(set(weighing.letters) - set(weighed.letters))
    expect(summed == weighing.summed and len(channel) == 1 and row not in values.letters)

    edit.start(y)
    q = queries.arranged(edit, "".join([*leading, query, scoring.summed]))
    k = keys.arranged(edit, "".join([*leading, key, scoring.summed]))
    v = values.bare(scaled=False)[0].arranged(edit, "".join([*outer, summed, channel]))
    regrouped = _regrouper(edit, [*path, *weights])
    scores = read_steps(edit, path, regrouped, head_size)
    scores.scale = (scores.scale or 0.0) * q_factor * k_factor
    scores.dropout = dropout_rate(dropouts[0]["p"]) if dropouts else 0.0
    dtype = value(y).dtype
    narrow = dtype == value(path[0]).dtype or dtype == value(q).dtype == value(k).dtype
    require(narrow, "its q and k have a wider type than its values")
    q, k, v = regrouped(q, path[0]), regrouped(k, path[0]), regrouped(v, weights[-1])
    for scaling, factor in scores.query_scalings:
        q = edit.emit(scaling, q, factor)

    result = _attend(edit, q, k, v, scores, dtype)
    if value(result).dim() > value(y).dim():
        result = edit.emit(aten.flatten.using_ints, result, 0, 1)
    result = Factor(result, "".join([*outer, row, channel])).arranged(edit, weighing.letters)
    edit.replace({y: result}, [path[0]], RETURNED if _is_returned(softmax) else READ_ELSEWHERE)


def _weighted_sum(node: Node) -> tuple[list[Node], Node]:
    """The weights, through the casts, reshapes and dropouts after the softmax, and the product with V."""
    for user in node.users:
        if calls(user, *PRODUCTS) and not calls(user, aten.baddbmm):
            return [node], user
        if (is_cast(user) or regroups(user) or calls(user, aten.dropout)) and first(user) is node:
            try:
                steps, product = _weighted_sum(user)
                return [node, *steps], product
            except NoMatch:
                continue
    raise NoMatch


def _is_returned(node: Node) -> bool:
    onward = (user for user in node.users if is_cast(user) or calls(user, aten.mean, *RESHAPES))
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, onward))


def _regrouper(edit: Edit, steps: list[Node]) -> Callable[[Any, Node], Any]:
    """Gives a function that reshapes an operand from [batch * heads] to [batch, heads], where a graph uses both."""
    shapes = [value(step).shape for step in steps]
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


def _check_limits(q: Node, v: Node, dtype: torch.dtype) -> None:
    card = card_of(q)
    obstacle = card and card.attention_obstacle(str(dtype).removeprefix("torch."))
    require_within_limits(not obstacle, obstacle or "")
    require_within_limits(value(q).dim() in (2, 3, 4), f"its q has {value(q).dim()} axes rather than 2 to 4")
    size = number_of(value(q).shape[-1])
    most, step = native.MAX_HEAD_SIZE, native.GPU_HEAD_STEP
    require_within_limits(1 <= size <= most, f"its head size is {size}, and the limit is {most}")
    require_within_limits(size % step == 0 or not card, f"its head size is {size}, which is not a multiple of {step}")
    require_within_limits(same(value(v).shape[-1], size), "its values have another head size than its keys")


def _unrepeated(node: Node) -> Node:
    """K or V before GQA repeated each head for its group of query heads."""
    if calls(node, aten.repeat_interleave) and isinstance(node.args[1], int) and arguments(node)["dim"] in (1, -3):
        return first(node)
    spread = first(node) if calls(node, *RESHAPES) else None
    while calls(spread, aten.clone, aten.contiguous):
        spread = first(spread)
    if not calls(spread, aten.expand) or not calls(first(spread), aten.unsqueeze) or value(spread).dim() != 5:
        return node
    heads, (batch, count, group, *rest) = first(first(spread)), value(spread).shape
    repeats = same_shape(value(first(spread)).shape, [batch, count, 1, *rest]) and first(spread).args[1] in (2, -3)
    return heads if repeats and same_shape(value(node).shape, [batch, count * group, *rest]) else node


def _attend(edit: Edit, q: Node, k: Any, v: Any, scores: Scores, dtype: torch.dtype) -> Node:
    added, seen = scores.settle(), scores.visibility
    _check_limits(q, v, dtype)
    rank = value(q).dim()
    require(value(k).dim() == value(v).dim() == rank, "its q, k and v differ in rank")
    if rank == 4 and same(*(value(_unrepeated(x)).shape[1] for x in (k, v))):
        k, v = _unrepeated(k), _unrepeated(v)
    for _ in range(4 - rank):
        q, k, v = (edit.emit(aten.unsqueeze.default, x, -3) for x in (q, k, v))
    q, k, v = (edit.cast(x, dtype) for x in (q, k, v))
    (batch, heads, queries, size), (k_batch, kv_heads, keys, k_size) = value(q).shape, value(k).shape
    alike = same(k_batch, batch) and same(k_size, size) and same_shape(value(k).shape, value(v).shape)
    require(alike, "its q, k and v are broadcast")
    require(same(heads, kv_heads) or number_of(heads) % number_of(kv_heads) == 0, "its q is broadcast over the heads")
    require(not same(keys, 0), "it has no keys")
    in_range = (native.MIN_SOFTCAP <= abs(x) < native.MAX_SOFTCAP for x in (scores.scale, scores.softcap) if x)
    require(all(in_range), "its scale is out of range")

    is_decoding = not edit.trains and hint(queries) <= native.MAX_DECODE_QUERIES and hint(queries) < hint(keys)
    if is_decoding and len(added) == 1 and seen == Visibility():
        seen.terms += _outweighed(edit, _with_four_axes(edit, added[0], rank))
    plan_bits, plan_blocks = _plan(edit, seen, k, rank)
    bias, second_bias = [_dense_along_keys(edit, _as_bias(edit, x, rank)) for x in added] + [None] * (2 - len(added))
    sees_itself = (seen.lowest or 0) <= 0 <= (seen.highest or 0) and (
        seen.lowest is None or statically_known_true(queries <= keys)
    )
    empty_rows = None
    if scores.empty_row != 0 and (seen.terms or added or not sees_itself):
        empty_rows = edit.emit(aten.mean.dim, v, [2], True, dtype=torch.float32)
        if scores.empty_row != "mean":
            empty_rows = edit.emit(aten.full_like.default, empty_rows, math.nan)
    call = AttentionCall(
        q=q,
        k=k,
        v=v,
        scale=scores.scale,
        softcap=scores.softcap,
        lowest_offset=seen.lowest,
        highest_offset=seen.highest,
        plan_bits=plan_bits,
        plan_blocks=plan_blocks,
        bias=bias,
        second_bias=second_bias,
        empty_rows=empty_rows,
        dropout_p=scores.dropout,
    )
    y = edit.item(call.emit(edit), 0)
    for _ in range(4 - rank):
        y = edit.emit(aten.squeeze.dim, y, -3)
    return y


def _outweighed(edit: Edit, bias: Node) -> list[tuple[Node, bool]]:
    """Hides the keys whose bias lies so far below their row's largest that their weight is zero.

    A decoding step's additive mask is an input of the graph, so only its values can say which keys to skip.
    """
    if hint(value(bias).shape[1]) > 1:  # a position bias
        return []
    gap = HALF_GAP if value(bias).dtype == torch.float16 else -LOW_ADDEND
    wide = edit.emit_once(aten.to.dtype, bias, torch.float32)
    least = edit.emit_once(aten.sub.Tensor, edit.emit_once(aten.amax.default, wide, [-1], True), gap)
    return [(edit.emit_once(aten.lt.Tensor, wide, least), False)]


def _as_bias(edit: Edit, node: Node, rank: int) -> Node:
    """In training a graph input is passed unchanged: if we saved a view, autograd would miss a later write to it."""
    source = unexpanded(node)
    if edit.trains and source.op == "placeholder" and value(source).dim() in (1, 2, 3 if rank == 4 else 2):
        return source
    return _with_four_axes(edit, computed_unexpanded(edit, node), rank)


def _with_four_axes(edit: Edit, node: Node, rank: int) -> Node:
    node = unexpanded(node)
    while value(node).dim() < 4:
        node = edit.emit_once(aten.unsqueeze.default, node, 1 if value(node).dim() == rank == 3 else 0)
    return node


def _dense_along_keys(edit: Edit, bias: Node) -> Node:
    """A bias from an embedding has its heads side by side, so the kernels would read it an element at a time."""
    strides = value(bias).stride()
    return (
        edit.emit_once(aten.contiguous.default, bias)
        if statically_known_true(strides[-1] > 1) and 0 not in strides
        else bias
    )


def _plan(edit: Edit, seen: Visibility, k: Node, rank: int) -> tuple[Node | None, Node | None]:
    """One plan for what is left of the mask, shared by every layer that has the same."""
    mask = None
    for term, truth in seen.terms:
        term = term if truth else edit.emit_once(aten.logical_not.default, term)
        mask = term if mask is None else edit.emit_once(aten.logical_and.default, mask, term)
    if mask is None:
        return None, None
    mask = _with_four_axes(edit, mask, rank)
    if not same(value(mask).shape[-1], value(k).shape[2]):
        mask = edit.emit(aten.expand.default, mask, [-1, -1, -1, edit.emit(aten.sym_size.int, k, 2)])
    plan = PlanCall(mask=mask).emit(edit, once=True)
    return edit.item(plan, 0), edit.item(plan, 1)


PATTERNS = {
    aten.scaled_dot_product_attention.default: fuse_builtin,
    aten.softmax.int: fuse_written_out,
}
