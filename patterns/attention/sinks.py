"""A sink: one more score for each head, which a softmax takes in and whose weight is then dropped."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.patterns.attention.broadcasts import unexpanded
from fusedops.patterns.attention.scores import is_row_maximum
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    arguments,
    aten,
    before_widening,
    calls,
    first,
    is_cast,
    is_last_axis,
    is_plain,
    same,
    value,
)
from fusedops.refusal import require


@dataclass(frozen=True)
class Sink:
    """weights = softmax(cat([scores, column], -1))[..., :-1], or with the column first"""

    scores: Node
    column: Node
    weights: Node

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

    def by_head(self, edit: Edit) -> Node:
        reason = "its sink varies along another axis than the heads"
        require(value(self.scores).dim() == 4, reason)
        source = unexpanded(self.column)
        batch, _, queries, _ = [1, 1, 1, 1, *value(source).shape][-4:]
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
