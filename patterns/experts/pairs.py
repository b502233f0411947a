"""Reads how a graph sends each token to its experts: sorted for a grouped product, or pair by pair."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusedops.patterns.graph.nodes import (
    CASTS,
    arguments,
    aten,
    calls,
    first,
    is_cast,
    is_grouped_product,
    is_tensor,
    is_written,
    number,
    operands,
    same,
    same_shape,
    value,
)
from fusedops.patterns.graph.per_row import REGROUPINGS
from fusedops.refusal import NoMatch, expect


def plain(node: Any) -> Node:
    """Before the steps that keep every element's value and its place in the flat order."""
    expect(is_tensor(node))
    while (is_cast(node) or calls(node, *REGROUPINGS)) and not is_written(node):
        node = first(node)
    return node


def rows_taken(node: Node) -> tuple[Node, Node]:
    """`table[index]`"""
    if calls(node, aten.index_select) and node.args[1] == 0:
        return first(node), node.args[2]  # type: ignore[return-value]
    indices: Any = expect(calls(node, aten.index) and node.args[1])
    expect(len(indices) == 1 and value(indices[0]).dim() == 1 and value(indices[0]).dtype in (torch.int64, torch.int32))
    return first(node), indices[0]


def _result_of_sort(node: Node, index: int) -> Node:
    expect(calls(node, operator.getitem) and node.args[1] == index and calls(sort := first(node), aten.sort))
    expect(value(node).dim() == 1 and not arguments(sort)["descending"] and not is_written(node))
    return sort


def unsorted(node: Node) -> tuple[Node, Node] | None:
    """The rows and the sort, if this puts sorted rows back in their first order."""
    if calls(node, aten.index_copy) and node.args[1] == 0:
        return node.args[3], _result_of_sort(node.args[2], 1)  # type: ignore[arg-type, return-value]
    if not calls(node, aten.index, aten.index_select):
        return None
    rows, inverse = rows_taken(node)
    if calls(inverse, aten.argsort) and not arguments(inverse)["descending"]:
        return rows, _result_of_sort(first(inverse), 1)
    named = arguments(expect(inverse if calls(inverse, aten.index_put) else None))
    counting = named["values"]
    expect(
        len(named["indices"]) == 1
        and not named["accumulate"]
        and calls(counting, aten.arange)
        and len(counting.args) == 1
    )
    expect(same_shape(value(counting).shape, value(inverse).shape) and not is_written(counting))
    return rows, _result_of_sort(named["indices"][0], 1)


@dataclass(frozen=True)
class Product:
    """rows[pair] @ weight[expert].T + bias[expert]"""

    node: Node
    rows: Node
    weight: Node
    transposed: bool  # the weight is [experts, inputs, outputs]
    bias: Node | None
    ids: Node  # each pair's expert, in the pairs' own order


@dataclass(frozen=True)
class Order:
    """That of the rows: by this sort of the pairs' experts, or with none the pairs' own."""

    sort: Node | None

    def product_at(self, node: Node) -> Product:
        width = value(node).shape[-1]
        node, blanks = self.unblanked(node)
        for own, other in operands(node, aten.add):
            if is_tensor(other) and calls(plain(other), aten.index, aten.index_select):
                product, (bias, ids) = self._bare_product(plain(own)), rows_taken(plain(other))
                experts = value(product.weight).shape[0]
                expect(
                    same_shape(value(bias).shape, [experts, width]) and same_shape(value(own).shape, value(other).shape)
                )
                # A pair past the last expert reads a clamped bias, which it must then lose again.
                is_blanked = blanks and calls(ids, aten.clamp) and arguments(ids)["min"] in (None, 0)
                if is_blanked and number(arguments(ids)["max"]) == experts - 1:
                    ids = first(ids)
                expect(self._is_each_rows_expert(ids, product.ids))
                break
        else:
            product, bias = self._bare_product(node), None
        expect(same(width, value(product.weight).shape[2 if product.transposed else 1]))
        self.check_blanks(blanks, product)
        return Product(product.node, product.rows, product.weight, product.transposed, bias, product.ids)

    def unblanked(self, node: Node) -> tuple[Node, list[Node]]:
        """Before the rows of some pairs were set to zero, and the masks that did it."""
        masks: list[Node] = []
        node = plain(node)
        while self.sort and calls(node, aten.masked_fill) and number(node.args[2]) == 0:
            mask: Any = node.args[1]
            expect(same_shape(value(mask).shape, [value(first(self.sort)).shape[0], 1]) and value(node).dim() == 2)
            node, masks = plain(first(node)), [*masks, plain(mask)]
        return node, masks

    def check_blanks(self, masks: list[Node], product: Product) -> None:
        """They must pick the pairs whose index lies past the last expert, which our op skips."""
        for mask in masks:
            expect(calls(mask, aten.ge) and number(mask.args[1]) == value(product.weight).shape[0])
            expect(self._is_each_rows_expert(first(mask), product.ids))

    def in_first_order(self, by_row: Node) -> Node:
        if self.sort is None:
            return by_row
        table, order = rows_taken(by_row)
        expect(_result_of_sort(order, 1) is self.sort)
        return table

    def tokens_behind(self, rows: Node, chosen: int) -> Node:
        """x, if each row is its pair's token's."""
        if self.sort is None:
            named = arguments(expect(rows if calls(rows, aten.repeat_interleave) else None))
            expect(named["dim"] == 0 and not is_tensor(named["repeats"]) and number(named["repeats"]) == chosen)
            return first(rows)
        x, tokens = rows_taken(rows)
        divides = calls(tokens, aten.floor_divide) or (
            calls(tokens, aten.div) and arguments(tokens).get("rounding_mode")
        )
        expect(divides and number(tokens.args[1]) == chosen and _result_of_sort(first(tokens), 1) is self.sort)
        return x

    def _is_each_rows_expert(self, node: Node, ids: Node) -> bool:
        return node is ids if self.sort is None else _result_of_sort(node, 0) is self.sort

    def _bare_product(self, node: Node) -> Product:
        if self.sort is not None:
            expect(is_grouped_product(node))
            rows, weight, ends, *rest = arguments(node).values()
            expect(value(rows).dim() == 2 and value(weight).dim() == 3 and all(x is None for x in rest))
            self._check_ends(ends, value(weight).shape[0])
            return Product(node, rows, weight, True, None, first(self.sort))
        expect(calls(node, aten.bmm))
        operands: Any = node.args
        for transposed in (False, True):
            matrices, rows = operands[::-1] if transposed else operands
            if calls(matrices, aten.index, aten.index_select) and same(value(rows).shape[1 if transposed else 2], 1):
                weight, ids = rows_taken(matrices)
                return Product(node, rows, weight, transposed, None, ids)
        raise NoMatch

    def _check_ends(self, ends: Any, experts: Any) -> None:
        """cumsum(histc(ids)), with a bin for each expert"""
        expect(calls(ends, aten.cumsum) and calls(counts := first(ends), aten.histc))
        named = arguments(counts)
        expect([number(named[name]) for name in ("bins", "min", "max")] == [experts, 0, experts - 1] and experts > 1)
        ids = named["self"]
        ids = first(ids) if calls(ids, *CASTS) and value(ids).dtype in (torch.float32, torch.int32) else ids
        expect(first(_result_of_sort(ids, 0)) is first(expect(self.sort)))
