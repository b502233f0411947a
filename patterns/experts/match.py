"""A layer's experts: two products for each pair of a token and a choice, a gate between them, and a weighted sum."""

import operator
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fusedops.ops.experts.calls import ExpertsCall, ExpertSumCall, GroupedLinearCall
from fusedops.ops.library import native
from fusedops.patterns.experts.gate import known_gate
from fusedops.patterns.experts.pairs import Order, Product, plain, unsorted
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.nodes import (
    PERMUTATIONS,
    after_casts,
    arguments,
    aten,
    calls,
    first,
    hint,
    is_grouped_product,
    is_tensor,
    is_written,
    number,
    number_of,
    operands,
    permutation,
    same,
    same_shape,
    value,
)
from fusedops.patterns.graph.per_row import REGROUPINGS, has_tensors, is_one, links, shape_of
from fusedops.refusal import NoMatch, Refusal, expect, require, require_within_limits

MAX_GATE_STEPS = 64
READ_ELSEWHERE = Refusal("the experts' products are read elsewhere too")

# With more tokens than this the products' arithmetic counts, and on these cards torch's own is the faster.
FEW_TOKENS = 16
NEWER_TENSOR_CORES = range(100, 120)
FAST_TF32 = (80, 90, *NEWER_TENSOR_CORES)


def fuse_experts(edit: Edit, total: Node) -> None:
    """(weights * down(gate(up(x for each choice)))).sum(choices)  ->  _experts(x, indices, weights, ...)

    A gate that we do not know runs as it is, between two `_experts_linear`.
    """
    named = arguments(total)
    expect(value(first(total)).dim() == 3 and named["dim"] in ([1], [-2]) and not named["keepdim"])
    tokens, chosen, width = value(first(total)).shape
    rows, weights, order, blanks = _before_the_sum(first(total), width)
    down = order.product_at(rows)
    order.check_blanks(blanks, down)
    inner = plain(down.rows)
    before, up, steps = _between(order, inner)
    source, blanks = order.unblanked(up.rows)
    order.check_blanks(blanks, up)
    x = order.tokens_behind(source, number_of(chosen))
    dtype = value(down.node).dtype
    expect(up.ids is down.ids and same_shape(value(x).shape, [tokens, width]) and value(up.node).dtype == dtype)
    expect(same(value(up.weight).shape[0], value(down.weight).shape[0]) and value(inner).dim() == 2)
    experts, y = number_of(value(up.weight).shape[0]), after_casts(total)
    edit.start(y)
    _check_limits(down, experts, tokens)

    shape = [edit.size(x, 0), number_of(chosen)]
    indices, weights = (_as_matrix(edit, each, shape, tokens) for each in (_unclamped(up.ids, experts), weights))
    first_step, second_step = (_step(edit, each, indices, dtype) for each in (up, down))
    first_step = first_step.replace(x=edit.cast(x, dtype), by_token=True)
    if gate := known_gate(before, inner):
        result = _whole(first_step, second_step, weights, gate).emit(edit)
    else:
        copies = {before: edit.cast(first_step.emit(edit), value(before).dtype)}
        for step in steps:
            args, kwargs = map_arg((step.args, step.kwargs), lambda operand: copies.get(operand, operand))
            copies[step] = edit.emit_as(step, *args, **kwargs)
        made = second_step.replace(x=edit.cast(copies[inner], dtype)).emit(edit)
        result = ExpertSumCall(rows=made, indices=indices, weights=weights, experts=experts).emit(edit)
    edit.replace({y: result}, [up.node, down.node], READ_ELSEWHERE)


def fuse_steps(edit: Edit, total: Node) -> None:
    """_experts_sum(_experts_linear(gate(_experts_linear(x))))  ->  _experts(x, ...)

    `experts_implementation="fusedops"` gives this.
    """
    summed = ExpertSumCall.of(total)
    expect(calls(summed.rows, GroupedLinearCall.op) and summed.weights)
    down = GroupedLinearCall.of(summed.rows)
    before = down.x
    for _ in range(MAX_GATE_STEPS):
        if calls(before, GroupedLinearCall.op):
            break
        before = expect(next((x for x in before.all_input_nodes if has_tensors(x) and shape_of(x)), None))
    up = GroupedLinearCall.of(expect(before if calls(before, GroupedLinearCall.op) else None))
    for call in (up, down):
        call.require_only("x", "indices", "weight", "bias", "by_token")
    summed.require_only("rows", "indices", "weights", "experts")
    expect(up.by_token and not down.by_token and up.indices is down.indices is summed.indices)
    expect(number(summed.experts) == value(up.weight).shape[0] == value(down.weight).shape[0])
    expect(same_shape(value(total).shape, value(up.x).shape) and value(total).dtype == value(up.x).dtype)
    edit.start(total)
    whole = _whole(up, down, summed.weights, expect(known_gate(before, down.x)))
    edit.replace({total: whole.emit(edit)}, [before, summed.rows], READ_ELSEWHERE)


def unfused_experts(graph: Graph, reported: Container[Node]) -> Iterator[Refusal]:
    """A layer has two grouped products, and is named once."""
    products = [node for node in graph.nodes if is_grouped_product(node)]
    if not any(calls(node, aten.sum) and node in reported for node in graph.nodes):
        for node in products[::2]:
            yield Refusal("its grouped products are not arranged as experts that we recognise", at=node)


def _whole(up: GroupedLinearCall, down: GroupedLinearCall, weights: Any, gate: dict[str, Any]) -> ExpertsCall:
    layers = {"gate_up_weight": up.weight, "gate_up_bias": up.bias, "down_weight": down.weight, "down_bias": down.bias}
    return ExpertsCall(x=up.x, indices=up.indices, weights=weights, **layers, **gate)


def _before_the_sum(node: Node, width: Any) -> tuple[Node, Node, Order, list[Node]]:
    """The second product's rows, their weights in the pairs' own order, the rows' order, and masks that blank some."""
    order, weights = Order(None), None
    blanks: list[Node] = []
    while True:
        earlier, masks = order.unblanked(node)
        if not calls(earlier, aten.mul, aten.index, aten.index_select, aten.index_copy):
            return node, expect(weights), order, blanks
        expect(same(value(earlier).shape[-1], width))
        blanks += masks
        if order.sort is None and (undone := unsorted(earlier)):
            expect(value(earlier).dim() == 2)
            node, order = undone[0], Order(undone[1])
            continue
        column = [*value(earlier).shape[:-1], 1]
        fitting = (
            (a, b) for a, b in operands(earlier, aten.mul) if is_tensor(b) and same_shape(value(b).shape, column)
        )
        node, factor = expect(next(fitting, None) if weights is None else None)
        expect(is_tensor(node) and same_shape(value(node).shape, value(earlier).shape))
        weights = order.in_first_order(plain(factor))


def _between(order: Order, inner: Node) -> tuple[Node, Product, list[Node]]:
    """Goes back to the first product. Each step on the way must work row by row, so that the rows' order is free."""
    found: dict[Node, Product] = {}
    pending, steps = [inner], set()
    while pending:
        node = pending.pop()
        if node in steps or node in found:
            continue
        try:
            expect(is_tensor(node) and value(node).dim() == 2)
            found[node] = order.product_at(node)
        except NoMatch:
            steps.add(node)
            pending += _operands_with_rows(node)
            expect(len(steps) <= MAX_GATE_STEPS and not is_written(node))
    expect(len(found) == 1)
    [(before, product)] = found.items()
    return before, product, sorted(steps)


def _operands_with_rows(node: Node) -> list[Node]:
    expect(node.op == "call_function" and has_tensors(node))
    rank, rows = len(shape_of(node)), shape_of(node)[0]
    if calls(node, *REGROUPINGS):
        expect(same(shape_of(first(node))[0], rows))
        return [first(node)]
    reason = "its gate mixes the rows of several tokens"
    axes = {operand: link.get(-rank) for operand, link in (links(node) or {}).items()}
    require(bool(axes) and None not in axes.values(), reason)
    found = [
        x for x, axis in axes.items() if axis == -len(shape_of(x)) and (is_one(rows) or not is_one(shape_of(x)[0]))
    ]
    return expect(found)


def _is_slower(arch: int, dtype: torch.dtype) -> bool:
    """Than torch's grouped products, for many tokens."""
    return arch not in FAST_TF32 if dtype == torch.float32 else arch in NEWER_TENSOR_CORES


def _check_limits(product: Product, experts: int, tokens: Any) -> None:
    require_within_limits(
        experts <= native.MAX_EXPERTS, f"it has {experts} experts, and the limit is {native.MAX_EXPERTS}"
    )
    if (card := card_of(product.node)) is None:
        return
    dtype = value(product.node).dtype
    obstacle = card.experts_obstacle(str(dtype).removeprefix("torch."))
    require_within_limits(not obstacle, obstacle or "")
    if is_grouped_product(product.node) and hint(tokens) > FEW_TOKENS:
        is_slower = _is_slower(card.arch, dtype)
        require_within_limits(not is_slower, "on this card torch's grouped products are the faster for many tokens")
        sizes = [number_of(size) for size in value(product.weight).shape[1:]]
        is_aligned = all(size % native.VECTOR_ELEMENTS == 0 for size in sizes)
        require_within_limits(is_aligned, f"its experts' sizes {sizes} are not multiples of {native.VECTOR_ELEMENTS}")


def _unclamped(ids: Node, experts: int) -> Node:
    """A clamp changes nothing where a top-k chose among the experts."""
    source = plain(first(ids)) if calls(ids, aten.clamp) else None
    if not calls(source, operator.getitem) or not calls(topk := first(source), aten.topk) or is_written(source):
        return ids
    named = arguments(ids)
    among = value(first(topk)).shape[arguments(topk)["dim"]]
    is_idle = (
        source.args[1] == 1
        and same(among, experts)
        and named["min"] in (None, 0)
        and number(named["max"]) == experts - 1
    )
    return first(ids) if is_idle else ids


def _as_matrix(edit: Edit, by_pair: Node, shape: list[Any], tokens: Any) -> Node:
    while (
        calls(by_pair, *REGROUPINGS)
        and not is_written(by_pair)
        and not same_shape(value(by_pair).shape, [tokens, shape[1]])
    ):
        by_pair = first(by_pair)
    return (
        by_pair
        if same_shape(value(by_pair).shape, [tokens, shape[1]])
        else edit.emit(aten.reshape.default, by_pair, shape)
    )


def _step(edit: Edit, product: Product, indices: Node, dtype: torch.dtype) -> GroupedLinearCall:
    if product.transposed and calls(product.weight, *PERMUTATIONS) and permutation(product.weight) == [0, 2, 1]:
        product = replace(product, weight=first(product.weight), transposed=False)
    weight = edit.cast(product.weight, dtype)
    weight = edit.emit(aten.transpose.int, weight, 1, 2) if product.transposed else weight
    return GroupedLinearCall(
        x=None, indices=indices, weight=weight, bias=edit.cast(product.bias, dtype), by_token=False
    )


PATTERNS = {aten.sum.dim_IntList: fuse_experts, ExpertSumCall.overload: fuse_steps}
