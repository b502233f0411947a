"""The attention call that every spelling ends in: its limits, its unrepeated K and V heads, its plan and its biases."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.ops.attention.calls import AttentionCall, PlanCall
from fusedops.ops.library import native
from fusedops.patterns.attention.batch import Batch
from fusedops.patterns.attention.broadcasts import computed_unexpanded, unexpanded
from fusedops.patterns.attention.masks import Visibility
from fusedops.patterns.attention.scores import LOW_ADDEND, Scores
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.nodes import (
    RESHAPES,
    arguments,
    aten,
    calls,
    first,
    hint,
    number_of,
    same,
    same_shape,
    value,
)
from fusedops.refusal import require, require_within_limits

HALF_GAP = 60000.0  # between a bias of 0 and fp16's lowest number


def _check_limits(edit: Edit, q: Node, v: Node, dtype: torch.dtype) -> None:
    card, type_name = card_of(q), str(dtype).removeprefix("torch.")
    obstacle = card and card.attention_obstacle(type_name)
    require_within_limits(not obstacle, obstacle or "")
    require_within_limits(value(q).dim() >= 2, "its q has one axis")
    sizes, most = [number_of(value(x).shape[-1]) for x in (q, v)], native.MAX_HEAD_SIZE
    for size in sizes:
        require_within_limits(1 <= size <= most, f"its head size is {size}, and the limit is {most}")
    fits = not (card and edit.trains) or card.attention_backward_fits(type_name, *sizes)
    require_within_limits(fits, f"this card has too little shared memory for the {type_name} gradient of its heads")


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


def attend(edit: Edit, q: Node, k: Node, v: Node, scores: Scores, dtype: torch.dtype) -> Node:
    """The result, with as many axes as q."""
    require(value(q).dim() == value(k).dim() == value(v).dim(), "its q, k and v differ in rank")
    batch = Batch.of(edit, q, k, v)
    y = edit.item(attention_call(edit, q, k, v, scores, dtype, batch).emit(edit), 0)
    for _ in range(4 - value(q).dim()):
        y = edit.emit(aten.squeeze.dim, y, -3)
    return batch.unfolded(y) if batch else y


def attention_call(
    edit: Edit, q: Node, k: Any, v: Any, scores: Scores, dtype: torch.dtype, samples: Batch | None
) -> AttentionCall:
    added, seen = scores.settle(), scores.visibility
    _check_limits(edit, q, v, dtype)
    rank = value(q).dim()
    if samples:
        (q, k, v), added, rank = map(samples.folded, (q, k, v)), [*map(samples.folded_mask, added)], 4
        seen.terms = [(samples.folded_mask(term), truth) for term, truth in seen.terms]
    if rank == 4 and same(*(value(_unrepeated(x)).shape[1] for x in (k, v))):
        k, v = _unrepeated(k), _unrepeated(v)
    for _ in range(4 - rank):
        q, k, v = (edit.emit(aten.unsqueeze.default, x, -3) for x in (q, k, v))
    q, k, v = (edit.cast(x, dtype) for x in (q, k, v))
    (batch, heads, queries, size), (k_batch, kv_heads, keys, k_size) = value(q).shape, value(k).shape
    alike = same(k_batch, batch) and same(k_size, size) and same_shape(value(k).shape[:3], value(v).shape[:3])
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
    return AttentionCall(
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
        sinks=scores.sinks,
    )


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
