"""Makes the tables that our kernel takes, from the channels that a graph multiplies by."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from fusedops.internals.graphs import CONJUGATES
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, calls, first, number_of, same_shape, value
from fusedops.patterns.rotary.algebra import Turn
from fusedops.patterns.rotary.channels import Channel
from fusedops.refusal import require

MOST_PIECES = 4  # of one table, such as one for each axis of a position
Entries = Sequence[Channel]


def is_per_channel(turn: Turn) -> bool:
    """Or else one entry serves both channels of a pair."""
    return any(a != b for a, b in (_sides(table, turn.interleaved) for table in (turn.cos, turn.sin)))


def repeats_entries(turn: Turn) -> bool:
    sides = (side for table in (turn.cos, turn.sin) for side in _sides(table, turn.interleaved))
    return any(len(set(side)) < len(side) for side in sides)


def emit_tables(edit: Edit, turn: Turn, per_channel: bool) -> tuple[Node, Node]:
    cos, sin = (_table(edit, each, turn.interleaved, per_channel) for each in (turn.cos, turn.sin))
    _require_alike([cos, sin])
    while value(cos).dim() < value(turn.x).dim():
        cos, sin = (edit.emit(aten.unsqueeze.default, table, 0) for table in (cos, sin))
    return cos, sin


def _sides(entries: Entries, interleaved: bool) -> tuple[Entries, Entries]:
    half = len(entries) // 2
    return (entries[::2], entries[1::2]) if interleaved else (entries[:half], entries[half:])


def _table(edit: Edit, entries: Entries, interleaved: bool, per_channel: bool) -> Node:
    sides = _sides(entries, interleaved)
    if not per_channel:
        return _gathered(edit, sides[0])
    if not interleaved or len(_pieces(entries)) <= MOST_PIECES:
        return _gathered(edit, entries)
    both = [_gathered(edit, side) for side in sides]
    _require_alike(both)
    return edit.emit_once(aten.flatten.using_ints, edit.emit_once(aten.stack.default, both, -1), -2)


def _pieces(entries: Entries) -> list[list[Channel]]:
    """Each is a slice of one tensor, with one sign."""
    pieces: list[list[Channel]] = []
    for entry in entries:
        piece = pieces[-1] if pieces else []
        step = entry.index - piece[-1].index if piece and piece[-1]._replace(index=entry.index) == entry else 0
        if step > 0 and (len(piece) == 1 or step == piece[1].index - piece[0].index):
            piece.append(entry)
        else:
            pieces.append([entry])
    return pieces


def _gathered(edit: Edit, entries: Entries) -> Node:
    pieces = _pieces(list(map(_before_conj, entries)))
    require(len(pieces) <= 2 * MOST_PIECES, "its tables' entries lie in no regular order")
    slices = [_sliced(edit, piece) for piece in pieces]
    _require_alike(slices)
    return slices[0] if len(slices) == 1 else edit.emit_once(aten.cat.default, slices, -1)


def _before_conj(entry: Channel) -> Channel:
    """`conj` only sets a flag, and Inductor may drop the copy that would apply it."""
    if calls(entry.node, *CONJUGATES) and value(entry.node).is_complex():
        entry = entry._replace(node=first(entry.node)).times(-1 if entry.index % 2 else 1)
    require(not value(entry.node).is_conj(), "its table is a view of a conjugate", "call conj() last")
    return entry


def _sliced(edit: Edit, piece: Entries) -> Node:
    once, (table, tail, start, sign) = edit.emit_once, piece[0]
    if value(table).is_complex():
        table, tail = once(aten.view_as_real.default, table), tail + 1
    if tail != 1:
        table = once(aten.flatten.using_ints, table, -tail) if tail else once(aten.unsqueeze.default, table, -1)
    if len(piece) < number_of(value(table).shape[-1]):
        step = piece[1].index - start if len(piece) > 1 else 1
        table = once(aten.slice.Tensor, table, -1, start, piece[-1].index + 1, step)
        table = table if step == 1 else once(aten.contiguous.default, table)
    if value(table).dtype == torch.float64:
        table = once(aten.to.dtype, table, torch.float32)
    return table if sign == 1 else once(aten.neg.default, table)


def _require_alike(tables: list[Node]) -> None:
    one, *others = map(value, tables)
    are_alike = all(x.dtype == one.dtype and same_shape(x.shape[:-1], one.shape[:-1]) for x in others)
    require(are_alike, "cos and sin differ in shape or type")
