"""Proves that an attention's queries are the same tokens as its keys.

Equal lengths do not show that: the queries of a cross-attention are other tokens, which its mask does not describe.
"""

import operator

from torch.fx import Node

from fusedops.ops.attention.calls import AttentionCall
from fusedops.ops.rotary.calls import RotaryCall
from fusedops.patterns.graph.nodes import aten, calls, first, is_tensor
from fusedops.patterns.graph.per_row import PIECES, inputs_behind, is_one, row_arguments, shape_of
from fusedops.patterns.padding.axes import Axes, Batch


def attends_to_itself(attention: AttentionCall, batch: Batch) -> bool:
    """Walks back from q and k through per-token ops. Whatever holds tokens for one must hold them for the other."""
    frontier: dict[tuple[Node, Axes], set[str]] = {}
    for side, node in (("q", attention.q), ("k", attention.k)):
        frontier.setdefault((node, batch.heads_axes()), set()).add(side)
    met = False
    while frontier:
        node, axes = place = max(frontier)
        marks = frontier.pop(place)
        shared = marks >= {"q", "k"}
        if not batch.spans(node, axes):
            continue
        # Two slices of one [2, batch, length, ...] tensor may hold two different texts.
        if shared and is_tensor(node) and not ("piece" in marks and _has_outer_axes(node, axes)):
            met = True
            continue
        operands = None if shared and calls(node, aten.cat, aten.stack) else _operands(node, axes, batch)
        if operands is None and inputs_behind(node):
            return False
        for earlier in (operands or {}).items():
            frontier.setdefault(earlier, set()).update(marks, ["piece"] * calls(node, *PIECES))
    return met


def _has_outer_axes(node: Node, axes: Axes) -> bool:
    shape = shape_of(node)
    return any(axis not in axes and not is_one(shape[axis]) for axis in range(-len(shape), max(axes)))


def _operands(node: Node, axes: Axes, batch: Batch) -> dict[Node, Axes] | None:
    if calls(node, operator.getitem) and calls(first(node), RotaryCall.op) and row_arguments(first(node)):
        call, other = RotaryCall.of(first(node)), "q" if node.args[1] else "k"  # one launch, but q does not read k
        rows = (getattr(call, name) for name in row_arguments(first(node)) if name != other)
        return dict.fromkeys(filter(None, rows), axes)
    return batch.operand_axes(node, axes) if node.op == "call_function" else None
