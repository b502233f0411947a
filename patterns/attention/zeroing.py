"""A mask that is applied twice: softmax(scores.masked_fill(hidden, fill)).masked_fill(hidden, 0)"""

import math
from dataclasses import replace

from torch.fx import Node

from fusedops.patterns.attention.scores import Hiding, Scores, is_moderate
from fusedops.patterns.graph.nodes import aten, calls, number, same, value
from fusedops.refusal import require


def is_zeroing(node: Node) -> bool:
    return calls(node, aten.masked_fill) and number(node.args[2]) == 0


def take_in_zeroing(scores: Scores, hidden: Node, v: Node) -> tuple[Node, Node | None]:
    """Gives V, and perhaps the rows of the result that must still be set to zero.

    The second mask matters only in a row whose visible keys are no higher than the fill, or that has none.
    """
    earlier, last = scores.steps[:-1], next(reversed(scores.steps), None)
    reason = "its weights are masked with another mask than its scores last were"
    require(isinstance(last, Hiding) and last.mask is hidden and not last.truth and last.addend is None, reason)
    assert isinstance(last, Hiding)
    require(scores.sinks is None, "its weights are masked after a softmax with a sink")
    if all(map(is_moderate, earlier)):
        scores.steps[-1], scores.empty_row = replace(last, fill=-math.inf), 0.0
        return v, None

    edit, reason = scores.edit, "its weights are masked after the softmax, beside a bias that may hide keys too"
    require(not edit.trains and value(hidden).dim() >= 2, reason)
    if last.fill == -math.inf:
        return v, edit.emit_once(aten.all.dim, hidden, -1, True)
    require(same(value(hidden).shape[-2], 1), reason, "fill with -inf")
    return edit.emit(aten.masked_fill.Scalar, v, edit.emit_once(aten.transpose.int, hidden, -1, -2), 0), None
