"""Rotary embedding, taken into the product that makes q and k. Only Hopper's 16-bit kernels have that epilogue."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.ops.library import TYPE_NUMBERS, native
from fusedops.ops.linear.calls import SIBLING_LAYERS, Layer, LinearCacheRotaryCall, LinearRotaryCall, SiblingLinearCall
from fusedops.ops.rotary.calls import CacheRotaryCall, RotaryCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    aten,
    calls,
    first,
    is_tensor,
    is_written,
    may_need_gradient,
    results_of,
    same_shape,
    value,
)
from fusedops.patterns.graph.per_row import inputs_behind
from fusedops.patterns.graph.writes import is_pure, share_memory, storages
from fusedops.patterns.linear.match import parameters_of, projection_of
from fusedops.patterns.linear.plain import CACHES, HEAD_NORMS, has_few_rows, runs_on_hopper
from fusedops.patterns.rotary.repeats import has_equal_pairs
from fusedops.refusal import expect

# The orders of q's axes, each as the permutation that makes it [..., tokens, heads, dim].
LAYOUTS: dict[int, list[tuple[int, ...]]] = {4: [(0, 2, 1, 3), (0, 1, 2, 3)], 3: [(0, 1, 2), (1, 0, 2)]}


def has_rotary_epilogue(x: Node) -> bool:
    """Not with few rows: those have a kernel of their own, and their rotary may write a cache."""
    return runs_on_hopper(x) and not has_few_rows(x)


def join_rotary(edit: Edit, rotary: Node) -> None:
    """q, k, v = _sibling_linear(x); _rotary(view(q), view(k))  ->  q, k, v = _linear_rotary(x); view(q), view(k)

    So too for one linear whose first columns are q and k.
    """
    call, turned = RotaryCall.of(rotary), dict(results_of(rotary))
    call.require_only("q", "k", "cos", "sin", "interleaved", "per_channel", "q_dtype", "k_dtype", *HEAD_NORMS)
    q, k, cos, sin = call.q, expect(call.k), call.cos, call.sin
    dtype, dim = value(q).dtype, _head_size(call)
    expect(len(turned) == len(rotary.users) == 2 and TYPE_NUMBERS[call.k_dtype] == dtype)

    edit.start(rotary)
    product = _product_behind(q)
    expect(_product_behind(k) is product and has_rotary_epilogue(first(product)))
    if calls(product, SiblingLinearCall.op):
        SiblingLinearCall.of(product).require_only("x", *SIBLING_LAYERS)
    if edit.trains:
        expect(calls(product, SiblingLinearCall.op) and edit.has_modes_of(product))
        expect(not any(map(may_need_gradient, inputs_behind(cos) | inputs_behind(sin))))
    views = sorted(_views_before(product, rotary))
    expect(not is_written(product, *views, *product.all_input_nodes, *turned.values(), *rotary.all_input_nodes))
    q_whole, k_whole = [value(product)] * 2 if is_tensor(product) else product.meta["val"][:2]
    orders = (order for order in LAYOUTS.get(value(q).dim(), []) if has_heads(q, order, q_whole, 0))
    order = expect(next(orders, None))
    q_heads, k_heads = (value(node).shape[order[-2]] for node in (q, k))
    k_start = 0 if k_whole is not q_whole else q_heads * dim
    expect(has_heads(k, order, k_whole, k_start) and same_shape(*(_rows(node, order) for node in (q, k))))
    expect(k_whole is q_whole or (q_whole.shape[-1], k_whole.shape[-1]) == (q_heads * dim, k_heads * dim))
    expect(same_shape([value(cos).shape[order[-2]]], [1]) and not storages(product) & (storages(cos) | storages(sin)))

    # Whatever else reads the product must do so later, and only the columns that are not rotated.
    ends = {storages(q).pop(): (q_heads * dim, q_whole), storages(k).pop(): (k_start + k_heads * dim, k_whole)}
    kept = [view for view in views if view.users.keys() - {*views, rotary}]
    expect(product.users.keys() <= set(views))
    expect(all(user in views or user > rotary for view in kept for user in view.users))
    expect(all(_starts_from(view, *ends[memory]) for view in kept for memory in storages(view) & ends.keys()))

    cos, sin = (_by_token(edit, call, table, order) for table in (cos, sin))
    leading = [edit.size(q, axis) for axis in order[:-2]]
    x = edit.emit(aten.reshape.default, first(product), [*[1, *leading][-2:], edit.size(first(product), -1)])
    layers = LinearRotaryCall.naming(_layers(edit, product, dtype))
    joined = LinearRotaryCall(
        x=edit.cast(x, dtype),
        **layers,
        cos=cos,
        sin=sin,
        q_heads=q_heads,
        k_heads=k_heads,
        interleaved=call.interleaved,
        q_gain=call.q_gain,
        k_gain=call.k_gain,
        eps=call.eps,
        gain_offset=call.gain_offset,
    ).emit(edit)
    new = _repeat_views(edit, product, joined, views)
    edit.replace({view: new[view] for view in kept} | {turned[0]: new[q], turned[1]: new[k]})


def join_cache_rotary(edit: Edit, rotary: Node) -> None:
    """q, k, v = _sibling_linear(x); _cache_rotary(view(q), view(k), view(v))  ->  view(_linear_cache_rotary(x))"""
    call, order = CacheRotaryCall.of(rotary), LAYOUTS[4][0]
    call.require_only("q", "k", "v", "cos", "sin", "per_channel", "q_dtype", *CACHES, *HEAD_NORMS)
    heads, dim, product = (call.q, call.k, call.v), _head_size(call), _product_behind(call.q)
    expect(calls(product, SiblingLinearCall.op) and runs_on_hopper(first(product)))
    linear, views = SiblingLinearCall.of(product), set(_views_before(product, rotary))
    linear.require_only("x", *SIBLING_LAYERS, "gain", "eps", "gain_offset")
    for node, whole in zip(heads, product.meta["val"], strict=True):
        expect(node in views and has_heads(node, order, whole, 0) and whole.shape[-1] == value(node).shape[1] * dim)
    expect(all(node.users.keys() <= {*views, rotary} for node in (product, *views)))
    expect(all(call.names_of(node) <= {"q", "k", "v"} for node in views))
    expect(not is_written(*product.all_input_nodes, call.cos, call.sin) and same_shape(value(call.cos).shape[1:2], [1]))

    edit.start(rotary)
    samples, q_heads, tokens = (edit.size(call.q, axis) for axis in range(3))
    joined = LinearCacheRotaryCall(
        x=edit.emit(aten.reshape.default, linear.x, [samples, tokens, edit.size(linear.x, -1)]),
        **LinearCacheRotaryCall.naming(linear.layers()),
        **{name: getattr(call, name) for name in (*CACHES, *HEAD_NORMS)},
        cos=_by_token(edit, call, call.cos, order),
        sin=_by_token(edit, call, call.sin, order),
        x_gain=linear.gain,
        x_eps=linear.eps,
        x_gain_offset=linear.gain_offset,
    ).emit(edit)
    q = edit.emit(aten.transpose.int, edit.emit(aten.reshape.default, joined, [samples, tokens, q_heads, dim]), 1, 2)
    edit.replace({rotary: q})


def _head_size(call: RotaryCall | CacheRotaryCall) -> int:
    """For a rotary that a product's epilogue can make: of whole heads, by one entry a pair, and in q's type."""
    dtype, dim = value(call.q).dtype, value(call.q).shape[-1]
    expect(isinstance(dim, int) and dim in native.ROTATED_HEAD_SIZES and TYPE_NUMBERS[call.q_dtype] == dtype)
    expect(same_shape(value(call.cos).shape[-1:], [dim if call.per_channel else dim // 2]))
    expect(not call.per_channel or all(has_equal_pairs(table, call.interleaved) for table in (call.cos, call.sin)))
    expect(all(value(x).dtype == dtype for x in (call.k, call.q_gain, call.k_gain) if x))
    expect(value(call.cos).dtype in (dtype, torch.float32))
    return int(dim)


def _is_view(node: Node) -> bool:
    source = first(node) if node.args else None
    if not isinstance(source, Node) or not is_pure(node) or calls(node, aten.view.dtype, aten.as_strided):
        return False
    return bool(storages(node)) and storages(node) <= storages(source)


def _product_behind(node: Node) -> Node:
    while _is_view(node):
        node = first(node)
    expect(calls(node, aten.linear, SiblingLinearCall.op))
    return node


def _views_before(node: Node, end: Node) -> Iterator[Node]:
    """The views of the product that come before the rotary, and every piece of a split among them."""
    for user in node.users:
        if _is_view(user) and first(user) is node and (user < end or user.target is operator.getitem):
            yield user
            yield from _views_before(user, end)


def _rows(node: Node, order: tuple[int, ...]) -> list[Any]:
    return [value(node).shape[axis] for axis in order[:-2]]


def has_heads(node: Node, order: tuple[int, ...], whole: Tensor, start: int) -> bool:
    """Whether the node, with its axes in this order, is every row of `whole` cut into heads from column `start` on."""
    view, width, rows = value(node), whole.shape[-1], _rows(node, order)
    strides = [rows[-1] * width, width, view.shape[-1], 1][-view.dim() :]
    facts = [math.prod(rows) * width == whole.numel(), view.storage_offset() == start]
    facts += [
        (view.shape[axis] == 1) | (view.stride(axis) == stride) for axis, stride in zip(order, strides, strict=True)
    ]
    inside = share_memory(view, whole) and whole.is_contiguous()
    fixed = isinstance(width, int) and isinstance(view.shape[order[-2]], int)
    return inside and fixed and all(map(statically_known_true, facts))


def _starts_from(node: Node, column: int, whole: Tensor) -> bool:
    """Whether this view of `whole` holds no column before `column`."""
    view, width = value(node), whole.shape[-1]
    if not is_tensor(node) or not statically_known_true(view.storage_offset() >= column):
        return False
    axes = zip(view.shape, view.stride(), strict=True)
    within_a_row = ((size - 1) * stride for size, stride in axes if not statically_known_true(stride % width == 0))
    return statically_known_true(view.storage_offset() + sum(within_a_row) < width)


def _by_token(edit: Edit, call: Any, table: Node, order: tuple[int, ...]) -> Node:
    """[samples, tokens, pairs] in q's type, which all layers share.

    A wider table is rounded, which costs no more than the rounding of q that the join saves.
    """
    once, q = edit.emit_once, value(call.q)
    table = once(aten.select.int, once(aten.permute.default, table, list(order)), -2, 0)
    table = table if len(order) == 4 else once(aten.unsqueeze.default, table, 0)
    step = 2 if call.per_channel and call.interleaved else 1
    table = once(aten.slice.Tensor, table, -1, 0, q.shape[-1] // 2 * step, step)
    table = table if value(table).dtype == q.dtype else once(aten.to.dtype, table, q.dtype)
    return table if step == 1 else once(aten.contiguous.default, table)


def _layers(edit: Edit, product: Node, dtype: torch.dtype) -> list[Layer]:
    if calls(product, aten.linear):
        return [parameters_of(edit, projection_of(product), dtype)]
    return SiblingLinearCall.of(product).layers()


def _repeat_views(edit: Edit, product: Node, joined: Node, views: list[Node]) -> dict[Node, Node]:
    def result(index: Any, like: Node) -> Node:
        shape = [edit.size(first(product), axis) for axis in range(value(like).dim() - 1)]
        return edit.emit(aten.reshape.default, edit.item(joined, index), [*shape, value(like).shape[-1]])

    new = {product: result(0, product)} if is_tensor(product) else {}
    for view in views:
        if first(view) is product and not is_tensor(product):
            new[view] = result(view.args[1], view)
        else:
            args, kwargs = map_arg((view.args, view.kwargs), lambda operand: new.get(operand, operand))
            new[view] = edit.emit(view.target, *args, **kwargs)
    return new
