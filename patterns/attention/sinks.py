"""A sink: one more score for each head, which a softmax takes in and whose weight is then dropped."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.patterns.attention.broadcasts import unexpanded
from fusedops.patterns.attention.steps import is_row_maximum
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    FLOATS,
    arguments,
    aten,
    before_casts,
    before_widening,
    calls,
    first,
    is_cast,
    is_last_axis,
    is_plain,
    is_tensor,
    operands,
    same,
    same_shape,
    sole_user,
    value,
)
from fusedops.refusal import require


@dataclass(frozen=True)
class Sink:
    """softmax(cat([scores, column], -1))[..., :-1], with the column last or first, or a gate that does the same"""

    scores: Node
    column: Node
    end: Node  # the first step after which the column is no longer seen
    lacks_key_axis: bool = False

    @staticmethod
    def around(softmax: Node) -> "Sink | None":
        joined = before_widening(first(softmax))
        if calls(joined, aten.sub) and is_plain(joined) and is_row_maximum(joined.args[1], first(joined)):
            joined = before_widening(first(joined))
        if not calls(joined, aten.cat) or len(first(joined)) != 2 or not is_last_axis(arguments(joined)["dim"], joined):
            return None
        for at in (1, 0):
            column, scores = first(joined)[at], first(joined)[1 - at]
            if same(value(column).shape[-1], 1) and (weights := _without_column(softmax, at, value(scores).shape[-1])):
                return Sink(scores, column, weights)
        return None

    @staticmethod
    def gating(y: Node, scores: Node) -> "Sink | None":
        """y * sigmoid(logsumexp(scores, -1) - sink)"""
        gated = sole_user(y)
        gate = next((b for a, b in operands(gated, aten.mul) if a is y and is_tensor(b)), None)
        if gated is None or gate is None or value(gated).dtype != value(y).dtype:
            return None
        gate = before_casts(gate)
        is_widened = calls(gate, aten.unsqueeze) and is_last_axis(gate.args[1], gate)
        gate = before_casts(first(gate)) if is_widened else gate
        if not calls(gate, aten.sigmoid) or not calls(gap := before_casts(first(gate)), aten.sub) or not is_plain(gap):
            return None
        total, sink = before_casts(first(gap)), gap.args[1]
        if not calls(total, aten.logsumexp) or before_widening(first(total)) is not scores or not is_tensor(sink):
            return None
        named = arguments(total)
        fits = is_last_axis(named["dim"], scores) and named["keepdim"] != is_widened
        fits = fits and same_shape(value(gap).shape, value(total).shape) and value(sink).dtype in FLOATS
        return Sink(scores, sink, gated, is_widened) if fits else None

    def by_head(self, edit: Edit) -> Node:
        reason = "its sink varies along another axis than the heads"
        require(value(self.scores).dim() == 4, reason)
        source = unexpanded(self.column)
        batch, _, queries, _ = [1, 1, 1, 1, *value(source).shape, *[1] * self.lacks_key_axis][-4:]
        require(same(batch, 1) and same(queries, 1), reason)
        return edit.emit(
            aten.expand.default, edit.emit(aten.reshape.default, source, [-1]), [edit.size(self.scores, 1)]
        )


def _without_column(node: Node, at: int, keys: Any) -> Node | None:
    for user in node.users:
        if is_cast(user) and first(user) is node and (found := _without_column(user, at, keys)):
            return found
        if calls(user, aten.slice) and is_last_axis((named := arguments(user))["dim"], node):
            starts_right = isinstance(start := named["start"] or 0, int) and start == 1 - at
            if starts_right and named["step"] == 1 and same(value(user).shape[-1], keys):
                return user
    return None
