"""Follows rows that an op picks or reorders, by doing the same to a tensor of their tokens' numbers."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.ops.linear.calls import LinearCall
from fusedops.ops.norm.calls import NormCall
from fusedops.patterns.graph.nodes import (
    CASTS,
    PERMUTATIONS,
    arguments,
    aten,
    calls,
    first,
    hint,
    is_tensor,
    number,
    value,
)
from fusedops.patterns.graph.per_row import REGROUPINGS, is_equal, is_one, links
from fusedops.patterns.padding.needs import Needs
from fusedops.refusal import expect

PICKS = (aten.slice, aten.narrow, aten.select, aten.index_select, aten.index, aten.gather, aten.flip, aten.roll)
# These give a row of zeros a finite value and a finite derivative, so it adds nothing to the weights' gradients.
HARMLESS = (
    *CASTS,
    *(aten.clone, aten.contiguous, aten.dropout, aten.add, aten.mul, aten.tanh, aten.gelu, aten.log_softmax),
    *(aten.linear, aten.layer_norm, LinearCall.op, NormCall.op),
)


@dataclass(frozen=True)
class Pick:
    """Rows that were picked from a padded tensor. Each is right if the token that it came from is kept."""

    numbers: Node  # of those tokens. It has the tensor's rank, and size 1 along the axes within a row.
    share: float = 1.0  # of the batch's tokens, in this call

    def varies_along(self, axis: int) -> bool:
        return not is_one(value(self.numbers).shape[axis])

    def after(self, node: Node, operand: Node, needs: Needs) -> "Pick":
        """The same for the result of `node`. Raises NoMatch if that mixes rows."""
        expect(is_tensor(node) and not node.meta.get("unbacked_bindings"))
        if calls(node, *PERMUTATIONS):
            return Pick(needs.edit.emit_on(node, self.numbers), self.share)
        if calls(node, *REGROUPINGS):
            return Pick(self._regrouped(node, needs), self.share)
        if calls(node, *PICKS):
            expect(first(node) is operand)
            return self._picked(node, needs)
        rank = value(operand).dim()
        expect(calls(node, *HARMLESS) or (calls(node, aten.div) and bool(number(node.args[1]))))
        link = (links(node) or {}).get(operand, {})
        expect(value(node).dim() == rank and all(link.get(a) == a for a in range(-rank, 0) if self.varies_along(a)))
        return self

    def _picked(self, node: Node, needs: Needs) -> "Pick":
        named, before = arguments(node), value(first(node))
        if calls(node, aten.index):
            axes = [axis for axis, index in enumerate(named["indices"]) if index is not None]
        else:
            axes = list(named["dims"]) if "dims" in named else [named["dim"]]
        expect(any(map(self.varies_along, axes)))
        numbers = self._expanded(first(node), range(before.dim()) if calls(node, aten.gather) else axes, needs)
        _, *options = node.args
        args, kwargs = needs.early((options, node.kwargs))
        share = hint(value(node).numel()) / max(hint(before.numel()), 1)
        return Pick(needs.edit.emit(node.target, numbers, *args, **kwargs), self.share * share)

    def _regrouped(self, node: Node, needs: Needs) -> Node:
        before, after = value(first(node)).shape, value(node).shape
        within = 0  # the last axes, which lie within a row and stay as they are
        while within < min(len(before), len(after)):
            if self.varies_along(-1 - within) or not is_equal(before[-1 - within], after[-1 - within]):
                break
            within += 1
        numbers = self._expanded(first(node), range(len(before) - within), needs)
        shape = needs.edit.shape(after[: len(after) - within]) + [1] * within
        return needs.edit.emit(aten.reshape.default, numbers, shape)

    def _expanded(self, node: Node, axes: Any, needs: Needs) -> Node:
        sizes = [-1] * value(node).dim()
        for axis in axes:
            if not self.varies_along(axis):
                [sizes[axis]] = needs.edit.shape([value(node).shape[axis]])
                expect(sizes[axis] != -1)
        return needs.edit.emit(aten.expand.default, self.numbers, sizes)
