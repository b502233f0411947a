"""A tensor that is 8-bit numbers times a scale for each row."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    BYTES,
    CASTS,
    FLOATS,
    PERMUTATIONS,
    RESHAPES,
    arguments,
    aten,
    before_casts,
    calls,
    first,
    is_tensor,
    is_written,
    operands,
    permutation,
    same_shape,
    value,
)
from fusedops.patterns.graph.per_row import is_one
from fusedops.refusal import expect

FAST_SUMS = "fast_sums"  # in a widened weight's `meta`: its FP8 product was allowed the tensor cores' short sums


@dataclass(frozen=True)
class Widened:
    numbers: Node
    scale: Node  # it broadcasts, and its last axis has one entry
    has_fast_sums: bool = False

    def emit(self, edit: Edit, dtype: torch.dtype) -> Node:
        """The one spelling that `widened_behind` reads. Layers that share an operand share this."""
        once = edit.emit_once
        scaled = once(aten.mul.Tensor, once(aten.to.dtype, self.numbers, torch.float32), self.scale)
        scaled.meta[FAST_SUMS] = self.has_fast_sums and scaled.meta.get(FAST_SUMS, True)
        return scaled if dtype == torch.float32 else once(aten.to.dtype, scaled, dtype)


def widened_behind(edit: Edit, node: Any) -> Widened | None:
    """For a result of `Widened.emit`, or the views that patterns take of one. It emits those of the parts."""
    if not is_tensor(node) or is_written(node):
        return None
    node = before_casts(node)
    if calls(node, aten.mul):
        for cast, scale in operands(node, aten.mul):
            if (numbers := bytes_behind(cast)) and is_row_scale(scale, numbers):
                return Widened(numbers, scale, node.meta.get(FAST_SUMS, False))
        return None
    regroups = node.target is aten.reshape.default and same_shape(*(value(x).shape[-1:] for x in (node, first(node))))
    slices = node.target is aten.slice.Tensor and value(node).dim() == 2 and arguments(node)["dim"] == 0
    whole = widened_behind(edit, first(node)) if regroups or slices else None
    if whole is None:
        return None
    numbers = edit.emit_on(node, whole.numbers)
    if all(map(is_one, value(whole.scale).shape)):
        return replace(whole, numbers=numbers, scale=edit.emit(aten.reshape.default, whole.scale, [1]))
    if not same_shape(value(whole.scale).shape[:-1], value(whole.numbers).shape[:-1]):
        return None
    if slices:
        return replace(whole, numbers=numbers, scale=edit.emit_on(node, whole.scale))
    sizes: Any = node.args[1]
    return replace(whole, numbers=numbers, scale=edit.emit(aten.reshape.default, whole.scale, [*sizes[:-1], 1]))


def bytes_behind(node: Any) -> Node | None:
    """The 8-bit tensor that this is a cast of."""
    if not calls(node, *CASTS) or value(node).dtype not in FLOATS or is_written(node, first(node)):
        return None
    numbers = value(first(node))
    return first(node) if numbers.dtype in BYTES and numbers.device == value(node).device else None


def is_row_scale(scale: Any, numbers: Node) -> bool:
    if not is_tensor(scale) or is_written(scale):
        return False
    entries, whole = value(scale), value(numbers)
    fits = entries.dim() <= whole.dim() and all(map(is_one, entries.shape[-1:]))
    rows = zip(entries.shape[::-1], whole.shape[::-1], strict=False)
    fits = fits and all(is_one(own) or same_shape([own], [other]) for own, other in rows)
    return fits and entries.dtype in FLOATS and entries.device == whole.device


def before_turn(node: Node) -> tuple[Node, bool]:
    """The matrix behind its transposes, and whether their number is odd."""
    is_turned = False
    while calls(node, *PERMUTATIONS) and value(node).dim() == 2:
        node, is_turned = first(node), is_turned != (permutation(node) == [1, 0])
    return node, is_turned


def before_regrouping(node: Node) -> Node:
    """Sees through the reshapes that keep the last axis."""
    while calls(node, *RESHAPES, aten.unsqueeze) and value(first(node)).dim() > 0:
        if not same_shape(value(node).shape[-1:], value(first(node)).shape[-1:]):
            break
        node = first(node)
    return node


def scale_as_column(edit: Edit, scale: Any, leading: Any) -> Node:
    """A scale for each of so many rows in their order, or one for all, as `Widened` holds it."""
    expect(is_tensor(scale) and value(scale).dtype in FLOATS and not is_written(scale))
    shape = value(scale).shape
    if all(map(is_one, shape)):
        return edit.emit_once(aten.reshape.default, scale, [1]) if len(shape) != 1 else scale
    source = before_regrouping(scale)
    if same_shape(value(source).shape, [*leading, 1]):
        return source
    return edit.emit_once(aten.reshape.default, scale, [*edit.shape(leading), 1])
