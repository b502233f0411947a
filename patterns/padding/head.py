"""A language model's head on packed rows: its product over the vocabulary, and its loss."""

from typing import Any

from torch.fx import Node

from fusedops.ops.library import native
from fusedops.patterns.adapters.stand_in import stand_in_behind
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import arguments, aten, calls, first, is_channel_vector, value
from fusedops.patterns.padding.reach import Reach


def has_unaligned_outputs(linear: Node) -> bool:
    y, bias = value(linear), arguments(linear)["bias"]
    outputs, plain = y.shape[-1], bias is None or is_channel_vector(bias, linear)
    return (
        y.is_cuda
        and y.dtype.itemsize == 2
        and plain
        and stand_in_behind(arguments(linear)["weight"]) is None
        and isinstance(outputs, int)
        and outputs > 1024
        and outputs % native.VECTOR_ELEMENTS > 0
    )


def aligned_linear(edit: Edit, node: Node, x: Any, *parameters: Any) -> Node:
    """Inductor pads a vocabulary to whole vectors itself, but not where it cannot know the number of rows."""
    emit, outputs = edit.emit, value(node).shape[-1]
    padded = [
        each
        and emit(
            aten.constant_pad_nd.default,
            each,
            [0, 0] * (value(each).dim() - 1) + [0, -outputs % native.VECTOR_ELEMENTS],
        )
        for each in parameters
    ]
    return emit(aten.slice.Tensor, edit.emit_as(node, x, *padded), -1, 0, outputs)


def takes_loss(reader: Node, reach: Reach) -> bool:
    """Whether this reader reduces a loss over the rows, and so needs only the kept rows' logits and labels."""
    if not calls(reader, aten.cross_entropy_loss, aten.nll_loss_nd) or reach.packed.get(first(reader)) != (-2,):
        return False
    named = arguments(reader)
    alone = not any(other in reach.packed for other in reader.all_input_nodes[1:])
    return named["reduction"] != 0 and value(named["target"]).dim() == 1 and alone
