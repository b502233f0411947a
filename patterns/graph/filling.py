"""A new tensor that is written piece by piece is a concatenation, which the patterns can see through."""

import itertools

from torch.fx import Graph, Node

from fusedops.patterns.graph.layout import evaluate, same_layout
from fusedops.patterns.graph.nodes import arguments, aten, calls, cuts_gradient, first, is_last_axis, sole_user, value
from fusedops.patterns.graph.per_row import is_equal


def fill_by_concatenation(graph: Graph) -> None:
    """x = empty(...); x[..., :n].copy_(a); x[..., n:].copy_(b)  ->  x = cat([a, b], -1)"""
    for whole in [node for node in graph.nodes if calls(node, aten.empty, aten.new_empty, aten.empty_like)]:
        copies = list(filter(None, itertools.takewhile(bool, map(_copy_into, sorted(whole.users)))))
        if not copies or not _fill(whole, copies):
            continue
        pieces = [copy.args[1] for copy in copies]
        result = evaluate(aten.cat.default, (pieces, -1), {})
        if not same_layout(result, value(whole)):
            continue
        last, slices = copies[-1], list(map(first, copies))
        last.target, last.args, last.kwargs = aten.cat.default, (pieces, -1), {}
        last.meta["val"] = value(whole)
        whole.replace_all_uses_with(last, delete_user_cb=lambda user: user not in slices)  # noqa: B023
        for node in [*copies[:-1], *slices, whole]:
            graph.erase_node(node)


def _copy_into(part: Node) -> Node | None:
    copy = sole_user(part) if calls(part, aten.slice) else None
    return (
        copy if calls(copy, aten.copy_) and first(copy) is part and not copy.users and not cuts_gradient(copy) else None
    )


def _fill(whole: Node, copies: list[Node]) -> bool:
    """Whether they write the last axis from end to end, with nothing in between to read it or change a piece."""
    width = 0
    for copy in copies:
        part, piece, named = value(first(copy)), value(copy.args[1]), arguments(first(copy))  # type: ignore[arg-type]
        is_next = is_last_axis(named["dim"], whole) and named["step"] == 1 and (named["start"] or 0) == width
        is_alike = (piece.dtype, piece.device, piece.dim()) == (part.dtype, part.device, part.dim())
        if not (
            is_next and is_alike and isinstance(part.shape[-1], int) and all(map(is_equal, piece.shape, part.shape))
        ):
            return False
        width += part.shape[-1]
    in_a_row = all(
        earlier.next is first(later) and first(later).next is later for earlier, later in itertools.pairwise(copies)
    )
    is_unread = all(user > copies[-1] for user in sorted(whole.users)[len(copies) :])
    return in_a_row and is_unread and is_equal(width, value(whole).shape[-1])
