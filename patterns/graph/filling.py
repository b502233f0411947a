"""A new tensor that is written piece by piece is a concatenation, which the patterns can see through."""

import itertools
import sys
from typing import Any

from torch.fx import Graph, Node

from fusedops.patterns.graph.layout import axis_order, evaluate
from fusedops.patterns.graph.nodes import (
    MODES,
    arguments,
    aten,
    calls,
    cuts_gradient,
    first,
    is_last_axis,
    is_opaque,
    sole_user,
    value,
)
from fusedops.patterns.graph.per_row import is_equal, is_one
from fusedops.patterns.graph.writes import written_inputs

BLANKS = (aten.empty, aten.new_empty, aten.empty_like, aten.zeros, aten.new_zeros, aten.zeros_like)


def fill_by_concatenation(graph: Graph) -> None:
    """x = empty(...); x[..., :n].copy_(a); x[..., n:].copy_(b)  ->  x = cat([a, b], -1)

    Two pieces that are written to the even and the odd channels are stacked.
    """
    for whole in [node for node in graph.nodes if calls(node, *BLANKS)]:
        copies = list(filter(None, itertools.takewhile(bool, map(_copy_into, sorted(whole.users)))))
        if not copies or not _are_undisturbed(whole, copies):
            continue
        if not (_interleave(copies) or _lie_end_to_end(whole, copies)):
            continue
        joined, slices = _joined(whole, copies), list(map(first, copies))
        if _order_of(joined[-1]) != _order_of(whole):
            for node in reversed(joined):
                graph.erase_node(node)
            continue
        joined[-1].meta["val"] = value(whole)
        whole.replace_all_uses_with(joined[-1], delete_user_cb=lambda user: user not in slices)  # noqa: B023
        for node in [*copies, *slices, whole]:
            graph.erase_node(node)


def _joined(whole: Node, copies: list[Node]) -> list[Node]:
    """The new nodes, of which the last is the whole."""
    last, made, dtype = copies[-1], [], value(whole).dtype

    def emit(target: Any, *args: Any) -> Node:
        with last.graph.inserting_before(last):
            made.append(last.graph.call_function(target, args))
        made[-1].meta = last.meta | {"val": evaluate(target, args, {})}
        return made[-1]

    pieces: list[Any] = [copy.args[1] for copy in copies]
    pieces = [piece if value(piece).dtype == dtype else emit(aten.to.dtype, piece, dtype) for piece in pieces]
    if _interleave(copies):
        emit(aten.flatten.using_ints, emit(aten.stack.default, pieces, -1), -2)
    else:
        emit(aten.cat.default, pieces, -1)
    return made


def _order_of(dense: Node) -> list[int]:
    return [axis for axis in axis_order(value(dense)) if not is_one(value(dense).shape[axis])]


def _copy_into(part: Node) -> Node | None:
    copy = sole_user(part) if calls(part, aten.slice) and is_last_axis(arguments(part)["dim"], part) else None
    if not calls(copy, aten.copy_) or first(copy) is not part or copy.users or cuts_gradient(copy):
        return None
    place, piece = value(part), value(copy.args[1])  # type: ignore[arg-type]
    is_alike = piece.dtype == place.dtype or (piece.is_floating_point() and place.is_floating_point())
    is_broadcast = piece.dim() != place.dim() or list(map(is_one, piece.shape)) != list(map(is_one, place.shape))
    return copy if is_alike and piece.device == place.device and not is_broadcast else None


def _are_undisturbed(whole: Node, copies: list[Node]) -> bool:
    """Whether nothing between the copies could read the whole, or change a piece."""
    node = copies[0]
    while node < copies[-1]:
        if node not in copies and (written_inputs(node) or is_opaque(node)):
            return False
        node = node.next
    in_one_mode = all(copy.meta.get(mode) == node.meta.get(mode) for copy in copies for mode in MODES)
    return sorted(copies) == copies and in_one_mode and all(x > copies[-1] for x in sorted(whole.users)[len(copies) :])


def _starts_and_steps(copies: list[Node]) -> list[tuple[Any, Any]]:
    return [(named["start"] or 0, named["step"]) for named in (arguments(first(copy)) for copy in copies)]


def _interleave(copies: list[Node]) -> bool:
    if _starts_and_steps(copies) != [(0, 2), (1, 2)]:
        return False
    even, odd = (value(copy.args[1]).shape[-1] for copy in copies)  # type: ignore[arg-type]
    return is_equal(even, odd) and all(arguments(first(copy))["end"] in (None, sys.maxsize) for copy in copies)


def _lie_end_to_end(whole: Node, copies: list[Node]) -> bool:
    *starts, end = itertools.accumulate((value(copy).shape[-1] for copy in copies), initial=0)
    are_known = all(isinstance(size, int) for size in (*starts, end))
    return are_known and _starts_and_steps(copies) == [(x, 1) for x in starts] and is_equal(end, value(whole).shape[-1])
