"""Rotary of a concatenation, such as of text and image tokens, is made piece by piece. Each can then join its maker."""

import operator
from typing import Any

from torch.fx import Node

from fusedops.ops.norm.calls import NormCall
from fusedops.ops.rotary.calls import RotaryCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    arguments,
    aten,
    before_views,
    calls,
    first,
    is_written,
    results_of,
    same,
    sole_user,
    value,
)
from fusedops.patterns.graph.per_row import is_one
from fusedops.refusal import expect


def turn_each_piece(edit: Edit, rotary: Node) -> None:
    """_rotary(cat(qs), cat(ks), tables)  ->  cat of _rotary(q, k, slice(tables)) for each q and k"""
    call = RotaryCall.of(rotary)
    call.require_only("q", "k", "cos", "sin", "interleaved", "per_channel", "q_dtype", "k_dtype")
    cats = [call.q, expect(call.k)]
    expect(all(calls(cat, aten.cat) and sole_user(cat) is rotary for cat in cats) and call.q is not call.k)
    [axis, *others] = {arguments(cat)["dim"] % value(cat).dim() for cat in cats}
    expect(not others and axis < value(call.q).dim() - 1 and len(first(call.q)) == len(first(cats[1])) > 1)
    expect(all(_can_take_it_in(piece, cat) for cat in cats for piece in first(cat)))

    edit.start(rotary)
    start: Any = 0
    turned = []
    for q, k in zip(*map(first, cats), strict=True):
        expect(same(value(q).shape[axis], value(k).shape[axis]))
        end = edit.size_op(operator.add, start, edit.size(q, axis))
        cos, sin = (
            table if is_one(value(table).shape[axis]) else edit.emit_once(aten.slice.Tensor, table, axis, start, end)
            for table in (call.cos, call.sin)
        )
        turned.append(call.replace(q=q, k=k, cos=cos, sin=sin).emit(edit))
        start = end
    movable = _cats_between(min(cats), rotary)
    new = {
        old: edit.emit(aten.cat.default, [edit.item(each, index) for each in turned], axis)
        for index, old in results_of(rotary)
    }
    last = max(new.values())
    edit.replace(new)
    for cat in movable:  # such as v's, which would read the products before the place where they join their rotary
        last.append(cat)


def _cats_between(start: Node, rotary: Node) -> list[Node]:
    """Those that may move to just after the rotary."""
    found, node = [], start
    while (node := node.next) is not rotary:
        is_free = calls(node, aten.cat) and not is_written(node, *node.all_input_nodes)
        if is_free and all(user > rotary for user in node.users):
            found.append(node)
    return found


def _can_take_it_in(piece: Node, cat: Node) -> bool:
    is_alike = value(piece).dtype == value(cat).dtype and value(piece).dim() == value(cat).dim()
    return is_alike and not is_written(piece) and calls(before_views(piece), NormCall.op, aten.linear)
