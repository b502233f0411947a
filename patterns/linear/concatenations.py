"""Concatenations that need no copy: of two products' tokens, and of a product's inputs."""

import operator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.ops.call import Call
from fusedops.ops.library import native
from fusedops.ops.linear.calls import Adapter, LinearIntoCall, LinearRotaryCall, SiblingLinearCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    PERMUTATIONS,
    RESHAPES,
    arguments,
    aten,
    before_views,
    calls,
    first,
    hint,
    is_last_axis,
    is_ours,
    is_written,
    results_of,
    same,
    sole_user,
    value,
)
from fusedops.patterns.linear import plain
from fusedops.patterns.linear.with_rotary import LAYOUTS, has_heads
from fusedops.refusal import expect

FEW_SAMPLES, MANY_TOKENS = 4, 1024  # each sample has a launch of its own, so one of these must hold


@dataclass(frozen=True)
class Piece:
    """One of a product's results, as a concatenation takes it."""

    view: Node
    cat: Node


def write_in_place(edit: Edit, cat: Node) -> None:
    """cat([q0, q1]), cat([k0, k1]), cat([v0, v1])  ->  q, k, v = empty; _linear_into(x0, q, k, v), and so for x1"""
    products = list(map(_siblings_behind, first(cat)))
    expect(len(set(products)) == len(products) > 1)
    by_result = list(zip(*map(_pieces_of, products), strict=True))
    for pieces in by_result:
        expect(list(first(pieces[0].cat)) == [each.view for each in pieces] and len({each.cat for each in pieces}) == 1)
    inputs = [first(product) for product in products]
    expect(all(value(x).dim() == 3 and same(value(x).shape[0], value(inputs[0]).shape[0]) for x in inputs))
    expect(
        hint(value(inputs[0]).shape[0]) <= FEW_SAMPLES or all(hint(value(x).shape[1]) >= MANY_TOKENS for x in inputs)
    )
    expect(not any(is_written(*product.all_input_nodes) for product in products))

    edit.start(earliest := min(pieces[0].cat for pieces in by_result))
    expect(max(products) < earliest)
    starts: list[Any] = [0]
    for x in inputs:
        starts.append(edit.size_op(operator.add, starts[-1], edit.size(x, 1)))
    outs: dict[str, Any] = {}
    new = {}
    for index, pieces in enumerate(by_result):
        whole, old = products[0].meta["val"][index], pieces[0].cat
        order = _order_of(pieces, [product.meta["val"][index] for product in products])
        rows = [edit.size(inputs[0], 0), starts[-1]]
        out = edit.emit(aten.empty.memory_format, [*rows, whole.shape[-1]], dtype=whole.dtype, device=whole.device)
        heads = edit.emit(aten.view.default, out, [*rows, *(value(old).shape[axis] for axis in order[2:])])
        outs[f"out{index}"], new[old] = out, (heads, [order.index(axis) for axis in range(len(order))])
    writes = [
        Call.of(product).to(LinearIntoCall, **outs, start=start).emit(edit)
        for product, start in zip(products, starts, strict=False)
    ]
    edit.replace({old: edit.emit(aten.permute.default, *laid_out) for old, laid_out in new.items()}, writes=writes)


def _siblings_behind(node: Node) -> Node:
    expect(calls(product := before_views(node), SiblingLinearCall.op, LinearRotaryCall.op))
    return product


def _pieces_of(product: Node) -> list[Piece]:
    results, pieces = dict(results_of(product)), []
    expect(len(results) == len(product.users) == native.MAX_SIBLINGS and Call.of(product).weight2)  # type: ignore[attr-defined]
    for _, view in sorted(results.items()):
        while calls(user := sole_user(view), *RESHAPES, *PERMUTATIONS) and first(user) is view:
            view = user
        expect(calls(user, aten.cat) and value(user).dtype == value(view).dtype and not is_written(view, user))
        pieces.append(Piece(view, expect(user)))
    return pieces


def _order_of(pieces: tuple[Piece, ...], wholes: list[Any]) -> tuple[int, ...]:
    """The permutation that makes each piece [samples, tokens, heads, dim] or [samples, tokens, channels]."""
    cat = pieces[0].cat
    axis, rank = arguments(cat)["dim"] % value(cat).dim(), value(cat).dim()

    def fits(view: Node, whole: Any, order: tuple[int, ...]) -> bool:
        shape = [value(view).shape[each] for each in order]
        has_rows = all(map(same, shape[:2], whole.shape[:2])) and all(isinstance(size, int) for size in shape[2:])
        return has_rows and (has_heads(view, order, whole, 0) if rank == 4 else value(view).is_contiguous())

    orders: dict[int, list[tuple[int, ...]]] = {4: LAYOUTS[4], 3: [(0, 1, 2)]}
    for order in orders.get(rank, []):
        if order[1] == axis and all(fits(each.view, whole, order) for each, whole in zip(pieces, wholes, strict=True)):
            return order
    return expect(None)


def read_in_place(edit: Edit, product: Node) -> None:
    """linear(cat([a, b], -1), weight)  ->  _linear(a, weight[:, :n]), with `b @ weight[:, n:].T` in its accumulator"""
    cat = first(product)
    expect(calls(cat, aten.cat) and sole_user(cat) is product and is_last_axis(arguments(cat)["dim"], cat))
    expect(plain.runs_on_hopper(product) and not plain.is_small(product) and len(first(cat)) == 2)
    widths = [value(piece).shape[-1] for piece in first(cat)]
    expect(all(isinstance(width, int) and width > 0 and width % native.VECTOR_ELEMENTS == 0 for width in widths))
    expect(all(value(piece).dtype == value(product).dtype and _is_made_whole(piece) for piece in first(cat)))
    expect(not is_written(*first(cat), *product.all_input_nodes))

    edit.start(product)
    call = plain.as_ours(edit, product)
    call.require_only("x", "weight", "bias", "activation")
    parts = [edit.emit(aten.slice.Tensor, call.weight, 1, *ends) for ends in ((0, widths[0]), (widths[0], sum(widths)))]
    deeper = widths.index(max(widths))
    term = Adapter(x=first(cat)[1 - deeper], b=parts[1 - deeper]).named(0)
    edit.replace({product: call.replace(x=first(cat)[deeper], weight=parts[deeper], **term).emit(edit)})


def _is_made_whole(piece: Node) -> bool:
    """Inductor would write any other straight to its place."""
    return is_ours(source := before_views(piece)) or calls(source, aten.linear)
