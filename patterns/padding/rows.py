"""The rows that are kept, and the moves between a padded tensor and its packed twin.

A twin has the rank of the original, with a batch of one whose length is the number of kept rows. So an op's axes mean
the same on both.
"""

import operator
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

from fusedops.ops.attention.calls import KeptRowsCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, value
from fusedops.patterns.graph.per_row import is_one, shape_of
from fusedops.patterns.padding.axes import Axes
from fusedops.patterns.padding.mask import SHOWING_BIAS, Band
from fusedops.patterns.padding.needs import Needs


class KeptRows:
    def __init__(self, edit: Edit, needs: Needs, band: Band | None, least_tokens: int) -> None:
        """Under a finite fill, a query with no real key in `band` reads all of its sample, which is then kept whole.

        A batch of fewer than `least_tokens` computes all of its rows, and shows only those that are `kept`.
        """
        self.least_tokens = least_tokens
        self.edit, emit = edit, edit.emit
        self.samples, self.length = sizes = [needs.samples, needs.length]
        places = emit(aten.arange.default, self.length, device=needs.device)
        real = needed = needs.padding.emit(edit, sizes)
        for more in dict.fromkeys(needs.rows):
            needed = self._either(needed, self._at(places, more) if isinstance(more, int) else more.emit(edit, sizes))

        # By convention, code after the graph reads each sample's first row, and the row before each real token.
        before = emit(aten.where.self, self._at(places, -1), real, emit(aten.roll.default, real, [-1], [1]))
        usual = self._either(before, self._at(places, 0))
        self.kept = shown = self._either(needed, usual)
        self.has_whole_samples = band is not None and (bool(needs.rows) or needs.padding.is_bias)
        if band is not None:
            right = self._has_key(needs.padding.emit(edit, sizes, SHOWING_BIAS), places, band)
            if self.has_whole_samples:
                lacking = emit(aten.logical_and.default, needed, emit(aten.logical_not.default, right))
                whole = emit(aten.any.dim, lacking, 1, True)
                self.kept, right = self._either(self.kept, whole), self._either(right, whole)
            shown = emit(aten.logical_and.default, shown, right)
        self.skipped = emit(aten.logical_not.default, self.kept)
        self.hidden = self.skipped if shown is self.kept else emit(aten.logical_not.default, shown)
        self._number()

    def _either(self, a: Node, b: Node) -> Node:
        return self.edit.emit(aten.logical_or.default, a, b)

    def _at(self, places: Node, position: int) -> Node:
        place = position if position >= 0 else self.edit.size_op(operator.add, self.length, position)
        return self.edit.emit(aten.eq.Scalar, places, place)

    def _has_key(self, keys: Node, places: Node, band: Band) -> Node:
        """Whether one of `keys` lies within the band around each token."""
        emit, (lowest, highest) = self.edit.emit, band
        if lowest is None and highest is None:
            return emit(aten.any.dim, keys, 1, True)
        before = emit(aten.constant_pad_nd.default, emit(aten.cumsum.default, keys, 1), [1, 0])

        def count_before(offset: int) -> Node:
            ends = emit(aten.clamp.default, emit(aten.add.Tensor, places, offset), 0, self.length)
            return emit(aten.index_select.default, before, 1, ends)

        to_the_end = emit(aten.slice.Tensor, before, 1, -1) if highest is None else count_before(highest + 1)
        return (
            emit(aten.gt.Scalar, to_the_end, 0)
            if lowest is None
            else emit(aten.gt.Tensor, to_the_end, count_before(lowest))
        )

    def _number(self) -> None:
        """A skipped token's slot is the last kept one's: a sample's first is kept."""
        emit, numbered = self.edit.emit, KeptRowsCall(kept=self.kept, least_tokens=self.least_tokens).emit(self.edit)
        results = numbered.meta["val"]
        numbered.meta["unbacked_bindings"] = compute_unbacked_bindings(results[0].fake_mode.shape_env, results)
        self.sample_of, self.positions, self.slots, self.offsets = (self.edit.item(numbered, i) for i in range(4))
        self.count = emit(aten.sym_size.int, self.sample_of, 0)
        self.rows = emit(aten.add.Tensor, emit(aten.mul.Tensor, self.sample_of, self.length), self.positions)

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
        varying = {axis: index for axis, index in indices if -axis <= len(shape) and not is_one(shape[axis])}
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

    def spread(self, twin: Node, axes: Axes, fill: float | None = 0) -> Node:
        """The padded tensor again. With no `fill`, every kept row shows, and the others hold any value."""
        emit = self.edit.emit
        rows = emit(aten.movedim.intlist, twin, list(axes[::-1]), list(range(len(axes))))
        rows = emit(aten.squeeze.dim, rows, 1) if len(axes) == 2 else rows
        if self.edit.trains:  # the backward of a scatter is a gather, where that of a gather would add atomically
            sizes = [self.samples, self.length, *self.edit.shape(value(rows).shape[1:])]
            padded = emit(aten.new_full.default, rows, sizes, fill or 0)
            padded = emit(aten.index_put.default, padded, [self.sample_of, self.positions], rows)
        else:
            padded = emit(aten.index.Tensor, rows, [self.slots])
        if fill is not None and not (self.edit.trains and self.hidden is self.skipped and not self.least_tokens):
            sizes = [self.samples, self.length, *[1] * (value(rows).dim() - 1)]
            padded = emit(aten.masked_fill.Scalar, padded, emit(aten.reshape.default, self.hidden, sizes), fill)
        padded = padded if len(axes) == 2 else emit(aten.flatten.using_ints, padded, 0, 1)
        return emit(aten.movedim.intlist, padded, list(range(len(axes))), list(axes))

    def zeroed(self, node: Node, axes: Axes, fill: float) -> Node:
        """What `spread` would give, from a tensor that was computed with its padding."""
        emit = self.edit.emit
        sizes = [self.samples, self.length] if len(axes) == 2 else [-1]
        hidden = emit(aten.reshape.default, self.hidden, sizes + [1] * (len(shape_of(node)) - len(axes)))
        hidden = emit(aten.movedim.intlist, hidden, list(range(len(axes))), list(axes))
        return emit(aten.masked_fill.Scalar, node, hidden, fill)
