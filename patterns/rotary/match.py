"""Whatever turns pairs of channels by a table, with q and k joined into one launch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusedops.ops.library import TYPE_NUMBERS
from fusedops.ops.rotary.calls import RotaryCall
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.guards import tentative_guards
from fusedops.patterns.graph.nodes import (
    CASTS,
    FLOATS,
    after_casts,
    aten,
    calls,
    first,
    is_written,
    number_of,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.rotary.algebra import Turn, turn_at
from fusedops.patterns.rotary.channels import is_recast
from fusedops.patterns.rotary.tables import emit_tables, is_per_channel, repeats_entries
from fusedops.refusal import NoMatch, Refusal, expect, require

PARTNER_REACH = 64  # nodes: q's rotation and k's are written one after the other


@dataclass(frozen=True)
class Rotation:
    """A turn, with the casts before and after it taken in."""

    x: Node
    y: Node
    turn: Turn


def fuse_rotary(edit: Edit, end: Node) -> None:
    """rotate(q, cos, sin), rotate(k, cos, sin)  ->  _rotary(q, k, cos, sin)"""
    own = _rotation_at(end)
    partner = _partner(end, own)
    rotations = [partner, own] if partner else [own]
    edit.move_to(max(own.turn.products | partner.turn.products) if partner else own.y)
    per_channel = is_per_channel(own.turn)
    cos, sin = emit_tables(edit, own.turn, per_channel)
    card_of(cos)
    both = RotaryCall(
        q=rotations[0].x,
        k=own.x if partner else None,
        cos=cos,
        sin=sin,
        interleaved=own.turn.interleaved,
        per_channel=per_channel,
        q_dtype=TYPE_NUMBERS.index(value(rotations[0].y).dtype),
        k_dtype=TYPE_NUMBERS.index(value(own.y).dtype),
    ).emit(edit)
    edit.replace({each.y: _in_order(edit, edit.item(both, index), each.turn) for index, each in enumerate(rotations)})


def _in_order(edit: Edit, y: Node, turn: Turn) -> Node:
    """Inductor makes this move part of the copy that follows."""
    if not turn.parts_pairs:
        return y
    pairs = edit.emit(aten.transpose.int, edit.emit(aten.unflatten.int, y, -1, [len(turn.cos) // 2, 2]), -1, -2)
    return edit.emit(aten.flatten.using_ints, pairs, -2)


def _partner(end: Node, own: Rotation) -> Rotation | None:
    """An earlier rotation by the same tables, if neither result is needed before both are made."""

    def kind(rotation: Rotation) -> tuple[Any, ...]:
        x, turn = value(rotation.x), rotation.turn
        return turn.cos, turn.sin, turn.interleaved, x.dtype, x.dim(), number_of(x.shape[-1])

    node = end
    for _ in range(PARTNER_REACH):
        node = node.prev
        if node.op == "placeholder":
            break
        try:
            with tentative_guards():
                expect(node.target in PATTERNS and node not in own.turn.steps)
                expect(kind(other := _rotation_at(node)) == kind(own))
        except (NoMatch, Refusal):
            continue
        later = max(other.turn.products | own.turn.products)
        tables = {entry.node for entry in (*own.turn.cos, *own.turn.sin)}
        written = is_written(own.x, other.x, *tables, *(own.turn.steps | other.turn.steps) - {own.y, other.y})
        return other if all(user > later for user in [*other.y.users, *own.y.users]) and not written else None
    return None


def _rotation_at(end: Node) -> Rotation:
    turn = turn_at(end)
    # Tables that come round again are those of several heads, whose rotation ended before they were merged.
    repeats = repeats_entries(turn)
    expect(not repeats or len(set(turn.cos)) <= 2)
    x, y = turn.x, end
    while is_recast(x) and value(first(x)).dtype in FLOATS and _widens(x):
        x = first(x)
    user = sole_user(y)
    if value(y).dtype not in FLOATS and user and calls(user, *CASTS) and is_recast(user) and first(user) is y:
        y = user  # from fp64
    y = after_casts(y, computed_as=value(end).dtype)
    for operand in (x, y):
        card_of(operand)
    require(value(x).dim() <= 4, "it has more than four axes")
    require(not repeats, "its tables are broadcast over the channels")
    require(same_shape(value(y).shape, value(x).shape), "its tables are larger than the tensor that they rotate")
    return Rotation(x, y, turn)


def _widens(cast: Node) -> bool:
    before, after = value(first(cast)).dtype, value(cast).dtype
    return torch.promote_types(before, after) == after


ENDS = (aten.add.Tensor, aten.sub.Tensor, aten.addcmul.default, aten.cat.default)
PATTERNS = dict.fromkeys((*ENDS, aten.view.default, aten.reshape.default, aten.flatten.using_ints), fuse_rotary)
