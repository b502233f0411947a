"""The rows that are kept, and the moves between a padded tensor and its packed twin.

A twin has the rank of the original, with a batch of one whose length is the number of kept rows. So an op's axes mean
the same on both.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from fusedops.ops.registry import ops
from fusedops.patterns.edit import Edit
from fusedops.patterns.nodes import aten, same, value
from fusedops.patterns.padding.axes import Axes, shape_of
from fusedops.patterns.padding.mask import HIDING_BIAS, Flags


class KeptRows:
    def __init__(self, edit: Edit, keys: Node, padding: Flags, also_kept: Iterable[Flags | int]) -> None:
        """`keys` is any [batch, heads, length, dim] tensor that has the batch's sizes."""
        self.edit, emit = edit, edit.emit
        self.samples, self.length = (edit.size(keys, axis) for axis in (0, 2))
        self.real = self._flags(padding)

        # By convention a pooler reads each sample's first row, and a shifted loss the row before each real token.
        places = emit(aten.arange.default, self.length, device=value(keys).device)
        kept = emit(aten.logical_or.default, self.real, emit(aten.roll.default, self.real, [-1], [1]))
        wrapped = emit(aten.eq.Scalar, places, edit.size_op(operator.sub, self.length, 1))
        kept = emit(aten.where.self, wrapped, self.real, kept)
        for more in dict.fromkeys([0, *also_kept]):
            if isinstance(more, int):
                place = more if more >= 0 else edit.size_op(operator.add, self.length, more)
                kept = emit(aten.logical_or.default, kept, emit(aten.eq.Scalar, places, place))
            elif more != padding:
                kept = emit(aten.logical_or.default, kept, self._flags(more))
        self.skipped = emit(aten.logical_not.default, kept)
        self._number(kept, places)

    def _flags(self, flags: Flags) -> Node:
        source = self.edit.emit(aten.reshape.default, flags.source, [self.samples, self.length])
        if flags.is_bias:
            return self.edit.emit(aten.logical_not.default, self.edit.emit(aten.le.Scalar, source, HIDING_BIAS))
        return self.edit.emit(aten.ne.Scalar if flags.nonzero else aten.eq.Scalar, source, 0)

    def _number(self, kept: Node, places: Node) -> None:
        """A skipped token shares the slot of the last kept one before it, which there always is."""
        emit, tokens = self.edit.emit, self.edit.size_op(operator.mul, self.samples, self.length)
        within = emit(aten.cumsum.default, kept, 1)
        ends = emit(aten.cumsum.default, emit(aten.select.int, within, 1, -1), 0)
        offsets = emit(aten.constant_pad_nd.default, ends, [1, 0])
        starts = emit(aten.unsqueeze.default, emit(aten.slice.Tensor, offsets, 0, 0, -1), 1)
        self.slots = emit(aten.sub.Tensor, emit(aten.add.Tensor, within, starts), 1)
        self.offsets = emit(aten.to.dtype, offsets, torch.int32)

        # The skipped tokens are all sent to one spare slot at the end.
        targets = emit(aten.flatten.using_ints, emit(aten.masked_fill.Scalar, self.slots, self.skipped, -1))
        numbers = emit(aten.arange.default, tokens, device=value(places).device)
        table = emit(aten.index_put.default, emit(aten.constant_pad_nd.default, numbers, [0, 1]), [targets], numbers)
        tables = table, emit(aten.remainder.Scalar, table, self.length)
        cut = emit(ops._attention_rows.default, *tables, emit(aten.slice.Tensor, self.offsets, 0, -1))
        results = cut.meta["val"]
        cut.meta["unbacked_bindings"] = compute_unbacked_bindings(results[0].fake_mode.shape_env, results)
        self.rows, self.positions = self.edit.item(cut, 0), self.edit.item(cut, 1)
        self.count = emit(aten.sym_size.int, self.rows, 0)
        self.sample_of = emit(aten.div.Scalar_mode, self.rows, self.length, rounding_mode="floor")

    def twin_shape(self, node: Node, axes: Axes) -> list[Any]:
        sizes = list(shape_of(node))
        for axis in axes:
            sizes[axis] = 1
        shape = self.edit.shape(sizes)
        shape[axes[-1]] = self.count
        return shape

    def gather(self, node: Node, axes: Axes) -> Node:
        """The twin of a padded tensor, which may be broadcast over the samples, the length or both."""
        emit, shape = self.edit.emit, shape_of(node)
        indices = zip(axes, (self.sample_of, self.positions) if len(axes) == 2 else (self.rows,), strict=True)
        varying = {axis: index for axis, index in indices if -axis <= len(shape) and not same(shape[axis], 1)}
        if not varying:
            return node
        for _ in range(-min(axes) - len(shape)):
            node = emit(aten.unsqueeze.default, node, 0)
        leading = [*varying, *(axis for axis in axes if axis not in varying)]
        node = emit(aten.movedim.intlist, node, leading, list(range(len(axes))))
        picked = emit(aten.index.Tensor, node, list(varying.values()))
        if len(varying) == 2:
            picked = emit(aten.unsqueeze.default, picked, 1)
        return emit(aten.movedim.intlist, picked, list(range(len(axes))), list(axes[::-1]))

    def spread(self, twin: Node, axes: Axes, fill: float = 0) -> Node:
        """The padded tensor again."""
        emit = self.edit.emit
        rows = emit(aten.movedim.intlist, twin, list(axes[::-1]), list(range(len(axes))))
        rows = emit(aten.squeeze.dim, rows, 1) if len(axes) == 2 else rows
        if self.edit.trains:  # the backward of a scatter is a gather, where that of a gather would add atomically
            sizes = [self.samples, self.length, *self.edit.shape(value(rows).shape[1:])]
            padded = emit(aten.new_full.default, rows, sizes, fill)
            padded = emit(aten.index_put.default, padded, [self.sample_of, self.positions], rows)
        else:
            skipped = emit(
                aten.reshape.default, self.skipped, [self.samples, self.length, *[1] * (value(rows).dim() - 1)]
            )
            padded = emit(aten.masked_fill.Scalar, emit(aten.index.Tensor, rows, [self.slots]), skipped, fill)
        padded = padded if len(axes) == 2 else emit(aten.flatten.using_ints, padded, 0, 1)
        return emit(aten.movedim.intlist, padded, list(range(len(axes))), list(axes))
