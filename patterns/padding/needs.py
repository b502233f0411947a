"""The padded rows that the compiled code reads. They must be known by the first attention, where rows are packed."""

import operator
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, map_arg

from fusedops.internals.dispatch import tree_leaves
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, is_ours, is_tensor, is_written, value
from fusedops.patterns.graph.per_row import has_tensors, shape_of
from fusedops.patterns.graph.writes import has_dropout, is_pure
from fusedops.patterns.padding.axes import Axes, Batch
from fusedops.patterns.padding.mask import Flags, attention_at
from fusedops.refusal import expect

MOST_REPEATED = 64  # nodes that are computed a second time, earlier, for one reader


class Needs:
    """Each method raises NoMatch if what it is given cannot be worked out in time."""

    def __init__(self, edit: Edit, start: Node, batch: Batch, padding: Flags, packed: Container[Node]) -> None:
        self.edit, self.start, self.batch, self.padding, self.packed = edit, start, batch, padding, packed
        self.rows: list[Flags | int] = []  # tokens, or a position in every sample
        self._copies: dict[Node, Node] = {}
        edit.move_to(start)
        keys = attention_at(start).k
        self.device = value(keys).device
        self.samples, self.length = (edit.size(keys, axis) for axis in (0, 2))

    def keep(self, flags: Flags) -> None:
        if flags != self.padding:
            source = self.early(flags.source)
            expect(value(source).device == self.device)
            self.rows.append(replace(flags, source=source))

    def keep_numbered(self, numbers: Node, where: Node | None = None) -> None:
        """Keeps the tokens that have these numbers, wherever `where` is true."""
        emit = self.edit.emit
        if where is not None:
            numbers = emit(aten.where.ScalarOther, where, numbers, -1)  # to a spare place at the end
        places = self.edit.size_op(operator.add, self._count(), 1)
        marks, true = (
            emit(aten.full.default, shape, fill, dtype=torch.bool, device=self.device)
            for shape, fill in (([places], False), ([], True))
        )
        marks = emit(aten.index_put.default, marks, [numbers], true)
        self.rows.append(Flags(emit(aten.slice.Tensor, marks, 0, 0, -1), True))

    def numbers(self, node: Node, axes: Axes) -> Node:
        """Each token's number in the flattened batch, shaped to broadcast against the node."""
        expect(value(node).device == self.device)
        sizes = [self.samples, self.length] if len(axes) == 2 else [self._count()]
        numbers = self.edit.emit(aten.arange.default, self._count(), device=self.device)
        numbers = self.edit.emit(aten.reshape.default, numbers, sizes + [1] * (len(shape_of(node)) - len(axes)))
        return self.edit.emit(aten.movedim.intlist, numbers, list(range(len(axes))), list(axes))

    def early(self, arguments: Any) -> Any:
        """The same values, from before the first attention. Those that the graph makes later are computed again."""
        late: set[Node] = set()
        pending = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)]
        while pending:
            node = pending.pop()
            if node < self.start:
                expect(not self.edit.is_overwritten(node))
            elif node not in late and node not in self._copies:
                late.add(node)
                expect(len(late) <= MOST_REPEATED and self._can_repeat(node))
                pending += node.all_input_nodes
        for node in sorted(late):
            args, kwargs = map_arg((node.args, node.kwargs), lambda operand: self._copies.get(operand, operand))
            self._copies[node] = self.edit.emit(node.target, *args, **kwargs)
        return map_arg(arguments, lambda node: self._copies.get(node, node))

    def _can_repeat(self, node: Node) -> bool:
        if node in self.packed or node.meta.get("unbacked_bindings") or is_written(node):
            return False
        if not has_tensors(node):
            return isinstance(node.meta.get("val"), int | torch.SymInt)
        plain = node.target is torch.tensor or (is_pure(node) and not is_ours(node))
        rounds = not is_tensor(node) or value(node).is_floating_point()
        return plain and not has_dropout(node) and not (rounds and not self.edit.has_modes_of(node))

    def _count(self) -> Any:
        return self.edit.size_op(operator.mul, self.samples, self.length)
