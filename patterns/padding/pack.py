"""Moves a graph's per-token work onto packed rows."""

import math
import operator
from collections import defaultdict
from collections.abc import Collection

import torch
from torch.fx import Graph, Node, map_arg

from fusedops.ops.attention.calls import AttentionCall, PackedPlanCall
from fusedops.patterns.adapters.stand_in import drops_inputs
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.guards import assumed
from fusedops.patterns.graph.nodes import arguments, aten, calls, first, is_written, value
from fusedops.patterns.graph.per_row import REGROUPINGS, has_tensors, row_arguments, sole_piece
from fusedops.patterns.graph.writes import has_dropout
from fusedops.patterns.padding.axes import Axes
from fusedops.patterns.padding.head import aligned_linear, has_unaligned_outputs, takes_loss
from fusedops.patterns.padding.mask import attention_at, band_under_finite_fills, find_padding, planned_mask
from fusedops.patterns.padding.reach import Reach
from fusedops.patterns.padding.rows import KeptRows
from fusedops.patterns.padding.worth import least_tokens


def skip_padding(edit: Edit, graph: Graph, has_cuda_graphs: bool) -> int:
    """Returns how many attentions now run on packed rows: none, if the batch is too small to gain by it.

    Either way the outputs hold the same zeros. The graph is as it was if this refuses.
    """
    masks = find_padding(graph)
    band, mask = band_under_finite_fills(masks), next(iter(masks.values()))
    reach = Reach(edit, mask.batch, mask.flags, masks.keys())
    reach.follow(graph)

    least = least_tokens(reach, has_cuda_graphs)
    is_small = mask.batch.samples * mask.batch.length < least
    # Dynamic sizes are left to the op, which spares a second compile, unless a CUDA graph is at stake.
    if has_cuda_graphs and least and isinstance(is_small, torch.SymBool):
        is_small = assumed(is_small)
    packs = is_small is not True
    packer = Packer(edit, reach, KeptRows(edit, reach.needs, band, 0 if is_small is False else least), packs)
    changes = []
    for node in sorted([*reach.packed, *reach.readers]):
        edit.move_to(node)
        if node in reach.packed:
            packer.twin(node, reach.packed[node])  # which also finds the hidden states before the first attention
        elif not packs and node.op != "output":
            continue
        elif takes_loss(node, reach):
            logits, target = (arguments(node)[name] for name in ("self", "target"))
            changes += [(node, logits, packer.twin(logits, (-2,))), (node, target, packer.twin(target, (-1,)))]
        else:
            changes += [
                (node, old, new) for old in node.all_input_nodes if (new := packer.padded(old, node)) is not old
            ]
    for reader, old, new in changes:
        reader.replace_input_with(old, new)
    edit.erase_unused()
    return len(masks) if packs else 0


class Packer:
    def __init__(self, edit: Edit, reach: Reach, rows: KeptRows, packs: bool) -> None:
        """Unless it `packs`, `padded` reads no twin."""
        self.packs = packs
        self.edit, self.reach, self.rows, self.padding = edit, reach, rows, reach.padding
        self.twins: dict[tuple[Node, Axes], Node] = {}
        self.axes: dict[Node, set[Axes]] = defaultdict(set)  # of the nodes that are computed on packed rows
        self.from_input: set[Node] = set()  # those that are packed all the way back to a per-token graph input
        self.states: set[Node] = set()  # of those, the ones that depend on a weight, such as hidden states
        self.spread: dict[Node, Node] = {}

    def twin(self, node: Node, axes: Axes) -> Node:
        """The node's packed twin. It packs the operands first, so that the gather comes as early as it can."""
        if is_written(node):
            return self.rows.gather(node, axes)
        pending = [(node, axes)]
        while pending:
            if pending[-1] in self.twins:
                pending.pop()
                continue
            operands = self._per_token_operands(*pending[-1]) or {}
            missing = [each for each in operands.items() if each not in self.twins and not is_written(each[0])]
            if missing:
                pending += reversed(missing)
            else:
                self.twins[pending[-1]] = self._make_twin(*pending[-1], operands)
        return self.twins[node, axes]

    def _make_twin(self, node: Node, axes: Axes, operands: dict[Node, Axes]) -> Node:
        if node in self.reach.attentions:
            return self._attend(node)
        if operands:
            self.axes[node].add(axes)
            self._inherit(node, operands)
            return self._repeat(node, axes, operands)
        if node.op == "placeholder" and node is not self.padding.source and self.reach.batch.spans(node, axes):
            self.from_input.add(node)
        return self.rows.gather(node, axes)

    def padded(self, node: Node, reader: Node) -> Node:
        """What the reader takes instead of `node`.

        Hidden states from before the first attention get zeros like the later ones. Any other early output, such as a
        mask or a table, stays as it is.
        """
        is_returned = reader.op == "output"
        if node in self.reach.packed or (is_returned and node in self.states and len(self.axes[node]) == 1):
            if node not in self.spread:
                axes = self.reach.packed.get(node) or min(self.axes[node])
                fill, rows = self.reach.fills.get(node, 0), self.rows
                spread = rows.spread(self.twin(node, axes), axes, fill) if self.packs else rows.zeroed(node, axes, fill)
                self.spread[node] = self.edit.laid_out_like(node, spread)
            return self.spread[node]
        if is_returned and self.reach.is_end_of_cache(node) and not (self.packs and first(node) in self.reach.packed):
            return self.edit.emit_on(node, self.padded(first(node), reader))
        return node

    def _inherit(self, node: Node, operands: Collection[Node]) -> None:
        if not self.from_input.isdisjoint(operands):
            self.from_input.add(node)
            if calls(node, aten.embedding) or row_arguments(node) or not self.states.isdisjoint(operands):
                self.states.add(node)

    def _per_token_operands(self, node: Node, axes: Axes) -> dict[Node, Axes] | None:
        batch = self.reach.batch
        if node not in self.reach.packed:
            movable = node.op == "call_function" and not is_written(*node.all_input_nodes) and has_tensors(node)
            movable = movable and not has_dropout(node) and not drops_inputs(node)  # a twin would draw another mask
            movable = movable and node not in self.reach.readers  # its operands have their tokens along other axes
            if not movable or not batch.spans(node, axes) or not self.edit.has_modes_of(node):
                return None
            if calls(node, operator.getitem) and not self._per_token_operands(first(node), axes):
                return None
        return batch.operand_axes(node, axes)

    def _repeat(self, node: Node, axes: Axes, operands: dict[Node, Axes]) -> Node:
        twins = {operand: self.twin(operand, its) for operand, its in operands.items()}
        if calls(node, operator.getitem) and first(node) in self.reach.attentions:
            return twins[first(node)]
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
        """attention(q, k, v, band, plan(mask))  ->  attention(q, k, v, offsets, positions, ...)[0]"""
        edit, rows, call, axes = self.edit, self.rows, attention_at(node), self.reach.packed[node]
        twins = (self.twin(x, axes) for x in (call.q, call.k, call.v))
        q, k, v = (edit.emit(aten.transpose.int, edit.emit(aten.squeeze.dim, twin, 0), 0, 1) for twin in twins)

        # Packing keeps the tokens' order and shortens their distances. A causal band so holds as it is, while a window
        # only bounds what the plan then decides by position.
        lowest, highest = call.lowest_offset, call.highest_offset
        plan = PackedPlanCall(
            mask=self._mask(call),
            offsets=rows.offsets,
            positions=rows.positions,
            lowest_offset=None if lowest in (None, 0, 1) else lowest,
            highest_offset=None if highest in (None, 0, -1) else highest,
        ).emit(edit, once=True)
        packed = call.replace(
            q=q,
            k=k,
            v=v,
            offsets=rows.offsets,
            positions=rows.positions,
            padded_length=rows.length,
            lowest_offset=lowest and min(lowest, 1),
            highest_offset=highest and max(highest, -1),
            plan_bits=edit.item(plan, 0),
            plan_blocks=edit.item(plan, 1),
            empty_rows=self._empty_rows(call, axes),
        )
        y = edit.item(packed.emit(edit), 0)
        return edit.emit(aten.unsqueeze.default, edit.emit(aten.transpose.int, y, 0, 1), 0)

    def _empty_rows(self, call: AttentionCall, axes: Axes) -> Node | None:
        """The mean of V is right for the samples that are kept whole. No other sample shows a row that takes it."""
        old = call.empty_rows
        if calls(old, aten.full_like):
            shape = [self.rows.samples, *self.edit.shape(value(old).shape[1:])]
            return self.edit.emit(aten.full.default, shape, math.nan, dtype=torch.float32, device=value(old).device)
        if old is None or not self.rows.has_whole_samples:
            return None
        v = self.rows.spread(self.twin(call.v, axes), axes, fill=None)
        return self.edit.emit(aten.mean.dim, v, [2], True, dtype=torch.float32)

    def _mask(self, attention: AttentionCall) -> Node:
        mask = planned_mask(attention)
        if mask and not self.padding.is_bias:
            return mask
        once = self.edit.emit_once
        kept = once(aten.unsqueeze.default, once(aten.unsqueeze.default, self.rows.kept, 1), 1)
        return once(aten.logical_and.default, mask, kept) if mask else kept
