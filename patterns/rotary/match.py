"""Rotary embedding in its usual spellings, with q and k joined into one launch."""

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fusedops.ops.library import TYPE_NUMBERS
from fusedops.ops.rotary.calls import RotaryCall
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.guards import tentative_guards
from fusedops.patterns.graph.nodes import (
    RESHAPES,
    after_casts,
    arguments,
    aten,
    before_widening,
    calls,
    channel_range,
    first,
    is_last_axis,
    is_plain,
    is_tensor,
    is_written,
    number_of,
    operands,
    same_shape,
    sole_user,
    value,
)
from fusedops.refusal import NoMatch, Refusal, expect, require

PARTNER_REACH = 64  # nodes: q's rotation and k's are written one after the other


@dataclass(frozen=True)
class Rotation:
    x: Node
    y: Node
    core: Node  # y, before the casts and the pass-through channels were taken in
    cos: Node
    sin: Node
    interleaved: bool
    per_channel: bool


def fuse_rotary(edit: Edit, concat: Node) -> None:
    """rotate(q, cos, sin), rotate(k, cos, sin)  ->  _rotary(q, k, cos, sin)"""
    own = _rotation_at(concat)
    partner = _partner(concat, own)
    rotations = [partner, own] if partner else [own]
    edit.start(max(own.core, partner.core) if partner else own.y)
    cos, sin = (_with_rank(edit, table, value(own.x).dim()) for table in (own.cos, own.sin))
    both = RotaryCall(
        q=rotations[0].x,
        k=own.x if partner else None,
        cos=cos,
        sin=sin,
        interleaved=own.interleaved,
        per_channel=own.per_channel,
        q_dtype=TYPE_NUMBERS.index(value(rotations[0].y).dtype),
        k_dtype=TYPE_NUMBERS.index(value(own.y).dtype),
    ).emit(edit)
    edit.replace({rotation.y: edit.item(both, index) for index, rotation in enumerate(rotations)})


def _with_rank(edit: Edit, table: Node, rank: int) -> Node:
    while value(table).dim() < rank:
        table = edit.emit(aten.unsqueeze.default, table, 0)
    return table


def _partner(concat: Node, own: Rotation) -> Rotation | None:
    """An earlier rotation by the same tables, if neither result is needed before both are made."""

    def kind(rotation: Rotation) -> tuple[Any, ...]:
        x, layout = value(rotation.x), (rotation.interleaved, rotation.per_channel)
        return rotation.cos, rotation.sin, layout, x.dtype, x.dim(), number_of(x.shape[-1])

    node = concat
    for _ in range(PARTNER_REACH):
        node = node.prev
        if node.op == "placeholder":
            break
        try:
            with tentative_guards():
                other = _rotation_at(node) if node.target in PATTERNS else None
        except (NoMatch, Refusal):
            continue
        if other and kind(other) == kind(own):
            later = max(other.core, own.core)
            written = is_written(own.x, other.x, own.cos, own.sin)
            return other if all(user > later for user in [*other.y.users, *own.y.users]) and not written else None
    return None


def _rotation_at(concat: Node) -> Rotation:
    named = arguments(concat)
    expect(len(named["tensors"]) == 2 and is_last_axis(named["dim"], concat))
    interleaved = calls(concat, aten.stack)
    joined = expect(sole_user(concat)) if interleaved else concat
    if interleaved:
        expect(value(concat).dim() >= 2)
        *leading, pairs, _ = value(concat).shape
        expect(calls(joined, *RESHAPES) and same_shape(value(joined).shape, [*leading, 2 * pairs]))
    left, right = named["tensors"]
    rotation = (_by_channel if calls(left, aten.neg) else _by_pair)(joined, left, right, interleaved)

    x, cos, sin = value(rotation.x), value(rotation.cos), value(rotation.sin)
    for operand in (rotation.x, rotation.cos, rotation.y):
        card_of(operand)
    require(x.dim() <= 4, "it has more than four axes")
    require(cos.dtype == sin.dtype and same_shape(cos.shape, sin.shape), "cos and sin differ in shape or type")
    entries = number_of(x.shape[-1]) // (1 if rotation.per_channel else 2)
    require(cos.dim() >= 1 and number_of(cos.shape[-1]) == entries, "its tables are broadcast over the channels")
    require(same_shape(value(rotation.y).shape, x.shape), "its tables are larger than the tensor that they rotate")
    return _with_neighbours(rotation)


def _by_channel(turned: Node, minus_b: Node, a: Node, interleaved: bool) -> Rotation:
    """x * cos + concat(-b, a) * sin"""
    x = expect(_whole(a, first(minus_b), interleaved))
    with_sin = expect(sole_user(turned))
    y = expect(sole_user(with_sin))
    for with_cos, other in operands(y, aten.add):
        if other is with_sin:
            return Rotation(x, y, y, _factor(with_cos, x), _factor(with_sin, turned), interleaved, per_channel=True)
    raise NoMatch


def _by_pair(y: Node, new_a: Node, new_b: Node, interleaved: bool) -> Rotation:
    """concat(a * cos - b * sin, b * cos + a * sin)"""
    expect(calls(new_a, aten.sub) and is_plain(new_a))
    for a, cos in operands(new_a.args[0], aten.mul):
        for b, sin in operands(new_a.args[1], aten.mul):
            x = _whole(a, b, interleaved)
            for b_cos, a_sin in operands(new_b, aten.add):
                crossed = (b, cos) in operands(b_cos, aten.mul) and (a, sin) in operands(a_sin, aten.mul)
                if x and crossed and is_tensor(cos) and is_tensor(sin):
                    return Rotation(x, y, y, cos, sin, interleaved, per_channel=False)
    raise NoMatch


def _whole(a: object, b: object, interleaved: bool) -> Node | None:
    """The tensor whose pairs are (a, b)."""
    first_part, second_part = channel_range(a), channel_range(b)
    if not first_part or not second_part:
        return None
    x = before_widening(first_part[0])
    width = number_of(value(x).shape[-1])
    channels, half = range(width), width // 2
    sides = (channels[::2], channels[1::2]) if interleaved else (channels[:half], channels[half:])
    fits = width % 2 == 0 and before_widening(second_part[0]) is x and (first_part[1], second_part[1]) == sides
    return x if fits else None


def _factor(product: object, of: Node) -> Node:
    for own, other in operands(product, aten.mul):
        if is_tensor(own) and before_widening(own) is of and is_tensor(other):
            return other
    raise NoMatch


def _with_neighbours(rotation: Rotation) -> Rotation:
    """Takes in the casts after it, and `cat([rotate(x[:n]), x[n:]])` around it."""
    rotation = replace(rotation, y=after_casts(rotation.y))
    part, concat = channel_range(rotation.x), sole_user(rotation.y)
    if not calls(concat, aten.cat) or not is_last_axis(arguments(concat)["dim"], concat):
        return rotation
    pieces = first(concat)
    if len(pieces) != 2 or pieces[0] is not rotation.y:
        return rotation
    if same_shape(value(concat).shape, value(rotation.y).shape):  # n is the whole width
        return replace(rotation, y=after_casts(concat))
    if not part:
        return rotation
    whole, rotated = part
    channels = range(number_of(value(whole).shape[-1]))
    if rotated != channels[: len(rotated)]:
        return rotation
    if channel_range(pieces[1]) != (whole, channels[len(rotated) :]):
        return rotation
    return replace(rotation, x=whole, y=after_casts(concat))


PATTERNS = {aten.cat.default: fuse_rotary, aten.stack.default: fuse_rotary}
