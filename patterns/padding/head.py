"""A language model's head on packed rows: its product over the vocabulary, and its loss."""

from typing import Any

from torch.fx import Node, map_arg

from fusedops.ops.registry import VECTOR, ops
from fusedops.patterns.edit import Edit
from fusedops.patterns.nodes import arguments, aten, calls, first, is_channel_vector, is_written, value
from fusedops.patterns.padding.axes import has_tensors
from fusedops.patterns.padding.mask import Flags
from fusedops.patterns.padding.reach import Reach
from fusedops.patterns.writes import has_dropout, is_pure


def has_unaligned_outputs(linear: Node) -> bool:
    y, bias = value(linear), arguments(linear)["bias"]
    outputs, plain = y.shape[-1], bias is None or is_channel_vector(bias, linear)
    return (
        y.is_cuda
        and y.dtype.itemsize == 2
        and plain
        and isinstance(outputs, int)
        and outputs > 1024
        and outputs % VECTOR > 0
    )


def aligned_linear(edit: Edit, node: Node, x: Any, *parameters: Any) -> Node:
    """Inductor pads a vocabulary to whole vectors itself, but not where it cannot know the number of rows."""
    emit, outputs = edit.emit, value(node).shape[-1]
    padded = [
        each and emit(aten.constant_pad_nd.default, each, [0, 0] * (value(each).dim() - 1) + [0, -outputs % VECTOR])
        for each in parameters
    ]
    return emit(aten.slice.Tensor, edit.emit_as(node, x, *padded), -1, 0, outputs)


def labelled_rows(edit: Edit, loss: Node, reach: Reach) -> Flags | None:
    """The rows whose labels a loss does not ignore, if they can be worked out before the first attention."""
    if not calls(loss, aten.cross_entropy_loss, ops.linear_cross_entropy) or reach.packed.get(first(loss)) != (-2,):
        return None
    named, start = arguments(loss), next(iter(reach.attentions))
    late, pending = set(), [named["target"]]
    while pending:
        if (node := pending.pop()) >= start and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    movable = (
        not has_tensors(node) or (is_pure(node) and not is_written(node, *node.all_input_nodes)) for node in late
    )
    if start in late or value(named["target"]).dim() != 1 or not all(movable) or any(map(has_dropout, late)):
        return None
    early: dict[Node, Node] = {}
    for node in sorted(late):
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: early.get(operand, operand))
        early[node] = edit.emit(node.target, *args, **kwargs)
    return Flags(edit.emit(aten.ne.Scalar, early.get(named["target"], named["target"]), named["ignore_index"]), True)


def takes_loss(reader: Node, reach: Reach) -> bool:
    """Whether this reader reduces a loss over the rows, and so needs only the kept rows' logits and labels."""
    if not calls(reader, aten.cross_entropy_loss) or reach.packed.get(first(reader)) != (-2,):
        return False
    named = arguments(reader)
    return named["reduction"] != 0 and value(named["target"]).dim() == 1 and named["target"] not in reach.packed
