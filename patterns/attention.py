"""Softmax attention, built in or written out, with its masks and its repeated K and V heads."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.ops.attention import MAX_HEAD_SIZE
from fusedops.ops.registry import ops
from fusedops.patterns.edit import Edit
from fusedops.patterns.masks import Visibility
from fusedops.patterns.nodes import (
    RESHAPES,
    arguments,
    aten,
    before_widening,
    calls,
    first,
    is_cast,
    is_last_axis,
    is_tensor,
    number,
    number_of,
    operands,
    same,
    same_shape,
    value,
)
from fusedops.patterns.refusal import NoMatch, Refusal, require
from fusedops.patterns.scores import PRODUCTS, Scores, path_to_product, read_steps

DROPOUT = "it has dropout", "call model.eval()"


def fuse_builtin(edit: Edit, node: Node) -> None:
    """scaled_dot_product_attention(q, repeat(k), repeat(v), mask)  ->  _attention(q, k, v, band, plan(mask))"""
    named = arguments(node)
    require(number(named["dropout_p"]) == 0, *DROPOUT)
    require(named["scale"] is None or number(named["scale"]) is not None, "its scale depends on the data")
    require(isinstance(named["is_causal"], bool), "whether it is causal depends on the inputs")
    _start(edit, node, named["query"])

    scores = Scores(scale=number(named["scale"]), empty_row=0.0)
    if named["is_causal"]:
        scores.visibility.limit(highest=0)
    mask = named["attn_mask"]
    if mask is not None and value(mask).dtype == torch.bool:
        scores.visibility.restrict(mask)
    elif mask is not None:
        # Autocast narrows the mask too, which can turn a finite fill into -inf.
        scores.add(edit.cast(mask, value(node).dtype) if value(node).device.type in node.meta["autocast"] else mask)
    edit.replace({node: _attend(edit, named["query"], named["key"], named["value"], scores, value(node).dtype)})


def fuse_written_out(edit: Edit, softmax: Node) -> None:
    """softmax(mask(scale * q @ k.mT) + bias) @ v  ->  _attention(q, k, v, scale, band, plan(mask), bias)"""
    path = path_to_product(first(softmax))
    weights, y = _weighted_sum(softmax)
    require(is_last_axis(softmax.args[1], softmax), "its softmax is not over the keys")
    require(not any(calls(node, aten.dropout) for node in weights), *DROPOUT)
    require(same_shape(value(path[0]).shape, value(softmax).shape), "a mask or a bias is larger than its scores")
    scores = read_steps(path)
    (q, q_factor), (keys, k_factor) = map(_unscaled, path[0].args)
    scores.scale = (scores.scale or 0.0) * q_factor * k_factor

    _start(edit, y, q)
    require(value(keys).dim() >= 3, "its keys have no batch axis")
    k = _transposed(edit, keys)
    dtype = value(y).dtype
    narrow = dtype == value(path[0]).dtype or dtype == value(q).dtype == value(k).dtype
    require(narrow, "its q and k have a wider type than its values")
    shared = Refusal("the attention weights or scores are read elsewhere too", "drop output_attentions")
    edit.replace({y: _attend(edit, q, k, y.args[1], scores, dtype)}, [path[0]], shared)


def _weighted_sum(node: Node) -> tuple[list[Node], Node]:
    """The casts and dropouts after the softmax, and the product with V that ends them."""
    for user in node.users:
        if calls(user, *PRODUCTS) and first(user) is node:
            return [], user
        if (is_cast(user) or calls(user, aten.dropout)) and first(user) is node:
            try:
                steps, product = _weighted_sum(user)
                return [user, *steps], product
            except NoMatch:
                continue
    raise NoMatch


def _unscaled(node: Any) -> tuple[Node, float]:
    node = before_widening(node)
    for inner, other in operands(node, aten.mul):
        if is_tensor(inner) and (factor := number(other)) is not None and value(inner).dtype == value(node).dtype:
            return before_widening(inner), factor
    return node, 1.0


def _transposed(edit: Edit, node: Node) -> Node:
    rank = value(node).dim()
    if calls(node, aten.transpose) and {arguments(node)[name] % rank for name in ("dim0", "dim1")} == {
        rank - 2,
        rank - 1,
    }:
        return before_widening(first(node))
    return before_widening(first(node)) if calls(node, aten.mT) else edit.emit(aten.transpose.int, node, -2, -1)


def _start(edit: Edit, y: Node, q: Node) -> None:
    card, dtype = edit.start(y), str(value(y).dtype).removeprefix("torch.")
    require(value(q).dim() in (3, 4), f"its q has {value(q).dim()} axes rather than 3 or 4")
    size = number_of(value(q).shape[-1])
    require(1 <= size <= MAX_HEAD_SIZE, f"its head size is {size}, and the limit is {MAX_HEAD_SIZE}")
    if card:
        require(size % 8 == 0, f"its head size is {size}, which is not a multiple of 8")
        obstacle = card.attention_obstacle(dtype)
        require(obstacle is None, obstacle or "")


def _unrepeated(node: Node) -> Node:
    """K or V before each head was repeated for its group of query heads."""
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
    rank = value(q).dim()
    require(value(k).dim() == value(v).dim() == rank, "its q, k and v differ in rank")
    if rank == 4 and same(*(value(_unrepeated(x)).shape[1] for x in (k, v))):
        k, v = _unrepeated(k), _unrepeated(v)
    q, k, v = (edit.cast(x if rank == 4 else edit.emit(aten.unsqueeze.default, x, 1), dtype) for x in (q, k, v))
    (batch, heads, queries, size), (k_batch, kv_heads, keys, _) = value(q).shape, value(k).shape
    require(same(value(v).shape[-1], size), "its values have another head size than its keys")
    require(same(k_batch, batch) and same_shape(value(k).shape, value(v).shape), "its q, k and v are broadcast")
    require(same(heads, kv_heads) or number_of(heads) % number_of(kv_heads) == 0, "its q is broadcast over the heads")
    require(not same(keys, 0), "it has no keys")
    require(all(not x or 1e-20 <= abs(x) < 1e20 for x in (scores.scale, scores.softcap)), "its scale is out of range")

    scores.settle()
    seen = scores.visibility
    plan = _plan(edit, seen, k, rank)
    biases = [_with_four_axes(edit, bias, rank) for bias in scores.biases] + [None] * (2 - len(scores.biases))
    sees_itself = (seen.lowest or 0) <= 0 <= (seen.highest or 0) and (
        seen.lowest is None or statically_known_true(queries <= keys)
    )
    empty_rows = None
    if scores.empty_row != 0 and (seen.terms or scores.biases or not sees_itself):
        empty_rows = edit.emit(aten.mean.dim, v, [2], True, dtype=torch.float32)
        if scores.empty_row != "mean":
            empty_rows = edit.emit(aten.full_like.default, empty_rows, math.nan)
    band = seen.lowest, seen.highest
    y = edit.emit(ops._attention.default, q, k, v, scores.scale, scores.softcap, *band, *plan, *biases, empty_rows)
    return y if rank == 4 else edit.emit(aten.squeeze.dim, y, 1)


def _with_four_axes(edit: Edit, node: Node, rank: int) -> Node:
    while calls(node, aten.expand) and "written" not in node.meta:
        node = first(node)
    while value(node).dim() < 4:
        node = edit.emit_once(aten.unsqueeze.default, node, 1 if value(node).dim() == rank else 0)
    return node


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
    plan = edit.emit_once(ops._attention_plan.default, mask)
    return edit.item(plan, 0), edit.item(plan, 1)


PATTERNS = {
    aten.scaled_dot_product_attention.default: fuse_builtin,
    aten.softmax.int: fuse_written_out,
}
