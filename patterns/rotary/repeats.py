"""Proves that a table with an entry for each channel has the same one for both channels of a pair."""

import torch
from torch.fx import Node

from fusedops.internals.dispatch import OpOverload, tree_leaves
from fusedops.patterns.graph.nodes import (
    arguments,
    aten,
    calls,
    first,
    is_last_axis,
    is_tensor,
    is_written,
    same_shape,
    value,
)
from fusedops.patterns.graph.writes import is_pure
from fusedops.patterns.rotary.channels import is_recast


def has_equal_pairs(table: Node, interleaved: bool) -> bool:
    """It is `cat([x, x], -1)` or `x.repeat_interleave(2, -1)`, with the same done to every channel since."""
    if is_written(table) or not isinstance(table.target, OpOverload):
        return False
    if calls(table, aten.cat):
        if interleaved or not is_last_axis(arguments(table)["dim"], table):
            return all(has_equal_pairs(piece, interleaved) for piece in first(table))
        return len(first(table)) == 2 and len(set(first(table))) == 1
    if calls(table, aten.repeat_interleave):
        named = arguments(table)
        return interleaved and named["repeats"] == 2 and is_last_axis(named.get("dim"), table)
    if calls(table, aten.index, aten.movedim, aten.slice):  # as packed rows are gathered, or some tokens taken
        return _keeps_last_axis(table) and has_equal_pairs(first(table), interleaved)
    varying = [node for node in table.all_input_nodes if is_tensor(node) and value(node).dim() > 0]
    by_entry = torch.Tag.pointwise in table.target.tags or is_recast(table) or calls(table, aten.unsqueeze)
    if not by_entry or not is_pure(table) or len(varying) != 1:
        return False
    return same_shape(value(table).shape[-1:], value(varying[0]).shape[-1:]) and has_equal_pairs(
        varying[0], interleaved
    )


def _keeps_last_axis(node: Node) -> bool:
    rank, (_, *options) = value(first(node)).dim(), arguments(node).values()
    if calls(node, aten.index):
        return len(options[0]) < rank
    return all(axis % rank != rank - 1 for axis in tree_leaves(options[0] if calls(node, aten.slice) else options))
