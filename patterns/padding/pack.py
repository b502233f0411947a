"""Moves a graph's per-token work onto packed rows."""

import operator
from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node, map_arg

from fusedops.ops.registry import ops
from fusedops.patterns.edit import Edit
from fusedops.patterns.nodes import arguments, aten, calls, first, is_written, value
from fusedops.patterns.padding.axes import REGROUPINGS, ROW_WISE, Axes, has_tensors, sole_piece
from fusedops.patterns.padding.head import aligned_linear, has_unaligned_outputs, labelled_rows, takes_loss
from fusedops.patterns.padding.mask import Flags, find_padding, mask_terms, planned_mask
from fusedops.patterns.padding.reach import Reach
from fusedops.patterns.padding.rows import KeptRows
from fusedops.patterns.refusal import Refusal
from fusedops.patterns.writes import has_dropout


def skip_padding(edit: Edit, graph: Graph) -> int:
    """Returns how many attentions now run on packed rows. The graph is as it was if this refuses."""
    batch, padding, attentions = find_padding(graph)
    for attention in attentions:
        _require_a_key_for_each_query(attention, padding)
    reach = Reach(batch, padding, dict.fromkeys(attentions))
    reach.follow(graph)

    edit.move_to(attentions[0])
    reach.also_kept += filter(None, (labelled_rows(edit, reader, reach) for reader in reach.readers))
    packer = Packer(edit, reach, KeptRows(edit, attentions[0].args[1], padding, reach.also_kept), padding)  # type: ignore[arg-type]
    changes = []
    readers = dict.fromkeys([*reach.readers, graph.output_node()])
    for node in sorted([*reach.packed, *readers]):
        edit.move_to(node)
        if node in readers and takes_loss(node, reach):
            changes += [
                (node, old, packer.twin(old, axes))
                for old, axes in zip(node.all_input_nodes, [(-2,), (-1,)], strict=False)
            ]
        elif node in readers:
            changes += [
                (node, old, new) for old in node.all_input_nodes if (new := packer.padded(old, node)) is not old
            ]
        else:
            packer.twin(node, reach.packed[node])
    for reader, old, new in changes:
        reader.replace_input_with(old, new)
    edit.erase_unused()
    return len(attentions)


def _require_a_key_for_each_query(attention: Node, padding: Flags) -> None:
    """Under a finite fill a query with no key gives the mean of all values, the skipped ones too."""
    named = arguments(attention)
    sees_itself = (named["lowest_offset"] or 0) <= 0 <= (named["highest_offset"] or 0)
    if named["empty_rows"] and not (sees_itself and len(mask_terms(attention)) <= 1 - padding.is_bias):
        raise Refusal(
            "a real token may see no key, and then reads the padded ones", "use a boolean mask, as sdpa does", attention
        )


class Packer:
    def __init__(self, edit: Edit, reach: Reach, rows: KeptRows, padding: Flags) -> None:
        self.edit, self.reach, self.rows, self.padding = edit, reach, rows, padding
        self.twins: dict[tuple[Node, Axes], Node] = {}
        self.axes: dict[Node, Axes] = {}  # of the nodes that are computed on packed rows
        self.from_input: set[Node] = set()  # twinned all the way back to a graph input that has a row a token
        self.states: set[Node] = set()  # and of those, the ones that have met a weight: hidden states, keys and values
        self.spread: dict[Node, Node] = {}

    def twin(self, node: Node, axes: Axes) -> Node:
        """Before the first attention this works backwards, so that the gather comes as early as it can."""
        if is_written(node):
            return self.rows.gather(node, axes)
        if (node, axes) not in self.twins:
            if node in self.reach.attentions:
                self.twins[node, axes], self.axes[node] = self._attend(node), axes
            elif operands := self._per_token_operands(node, axes):
                self.twins[node, axes], self.axes[node] = self._repeat(node, axes, operands), axes
                self._inherit(node, operands)
            else:
                self.twins[node, axes] = self.rows.gather(node, axes)
                if node.op == "placeholder" and node is not self.padding.source and self.reach.batch.spans(node, axes):
                    self.from_input.add(node)
        return self.twins[node, axes]

    def padded(self, node: Node, reader: Node) -> Node:
        """What the reader takes instead of `node`.

        Hidden states from before the first attention get zeros like the later ones. Any other early output, such as a
        mask or a table, stays as it is.
        """
        if node in self.reach.packed or (reader.op == "output" and node in self.states):
            if node not in self.spread:
                spread = self.rows.spread(
                    self.twin(node, self.axes[node]), self.axes[node], self.reach.fills.get(node, 0)
                )
                self.spread[node] = self.edit.laid_out_like(node, spread)
            return self.spread[node]
        if (
            reader.op == "output"
            and calls(node, aten.slice)
            and first(node) in self.states
            and first(node) not in self.reach.packed
        ):
            return self.edit.emit(node.target, self.padded(first(node), reader), *node.args[1:], **node.kwargs)
        return node

    def _inherit(self, node: Node, operands: Collection[Node]) -> None:
        if not self.from_input.isdisjoint(operands):
            self.from_input.add(node)
            if calls(node, aten.embedding, *ROW_WISE) or not self.states.isdisjoint(operands):
                self.states.add(node)

    def _per_token_operands(self, node: Node, axes: Axes) -> dict[Node, Axes] | None:
        batch = self.reach.batch
        if node not in self.reach.packed:
            movable = node.op == "call_function" and not is_written(*node.all_input_nodes) and has_tensors(node)
            movable = movable and not has_dropout(node)  # the padded one may stay, and the two masks would differ
            if not movable or not batch.spans(node, axes) or not self.edit.has_modes_of(node):
                return None
            if calls(node, operator.getitem) and not self._per_token_operands(first(node), axes):
                return None
        return batch.operand_axes(node, axes)

    def _repeat(self, node: Node, axes: Axes, operands: dict[Node, Axes]) -> Node:
        twins = {operand: self.twin(operand, its) for operand, its in operands.items()}
        if piece := sole_piece(node):
            return self.edit.cast(twins[piece], value(node).dtype)
        if calls(node, aten.expand, *REGROUPINGS):
            target = aten.expand.default if calls(node, aten.expand) else aten.reshape.default
            return self.edit.emit(target, twins[first(node)], self.rows.twin_shape(node, axes))
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: twins.get(operand, operand))
        if calls(node, aten.linear) and has_unaligned_outputs(node) and not kwargs:
            return aligned_linear(self.edit, node, *args)
        return self.edit.emit_as(node, *args, **kwargs)

    def _attend(self, node: Node) -> Node:
        """_attention(q, k, v, band, plan(mask))  ->  _packed_attention(q, k, v, offsets, positions, ...)"""
        emit, rows, named = self.edit.emit, self.rows, arguments(node)
        twins = (self.twin(named[name], self.reach.packed[node]) for name in "qkv")
        q, k, v = (emit(aten.transpose.int, emit(aten.squeeze.dim, twin, 0), 0, 1) for twin in twins)

        # Packing keeps the tokens' order and shortens their distances. A causal band so holds as it is, while a window
        # only bounds what the plan then decides by position.
        lowest, highest = named["lowest_offset"], named["highest_offset"]
        window = None if lowest in (None, 0, 1) else lowest, None if highest in (None, 0, -1) else highest
        band = lowest and min(lowest, 1), highest and max(highest, -1)
        plan = self.edit.emit_once(
            ops._packed_attention_plan.default, self._mask(node), rows.offsets, rows.positions, *window
        )
        options: list[Any] = [named["scale"], named["softcap"], *band, self.edit.item(plan, 0), self.edit.item(plan, 1)]
        packing = rows.offsets, rows.positions, rows.length
        options += [named["bias"], named["second_bias"], named["dropout_p"]]
        y = emit(ops._packed_attention.default, q, k, v, *packing, *options)
        return emit(aten.unsqueeze.default, emit(aten.transpose.int, y, 0, 1), 0)

    def _mask(self, attention: Node) -> Node:
        mask = planned_mask(attention)
        if mask and not self.padding.is_bias:
            return mask
        real = self.edit.emit_once(
            aten.unsqueeze.default, self.edit.emit_once(aten.unsqueeze.default, self.rows.real, 1), 1
        )
        return self.edit.emit_once(aten.logical_and.default, mask, real) if mask else real
