"""Training under autocast makes a dozen small casts a layer, whose launches cost more than their work."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusedops.internals.dispatch import foreach_copy
from fusedops.patterns.capture.blocks import enter_block, leave_block
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, first, narrows, value

# A group's 16-bit gradients are all held until the last is ready, so groups stay small beside a model.
GROUP_ELEMENTS = 2**25


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    foreach_copy(copies, list(tensors))
    return tuple(copies)


class _Casts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return _copies(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [each for each in gradients if each is not None]
        wide = iter(_copies(present, torch.float32) if present else ())
        return None, *(None if each is None else next(wide) for each in gradients)


def cast_together(dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
    return _Casts.apply(dtype, *weights)


def group_weight_casts(edit: Edit, graph: Graph) -> None:
    """w0.to(dtype), w1.to(dtype), ...  ->  cast_together(dtype, w0, w1, ...), for the weights that a GPU trains"""
    for linear in graph.find_nodes(op="call_function", target=aten.linear.default):
        edit.move_to(linear)
        for weight in filter(_is_trained, linear.all_input_nodes):
            linear.replace_input_with(weight, edit.cast(weight, value(linear).dtype))

    groups: dict[Any, list[list[Node]]] = defaultdict(lambda: [[]])
    for cast in graph.nodes:
        for own in groups.values() if cast.target in (enter_block, leave_block) else ():
            own.append([])  # a cast that is made in another block would be saved
        if narrows(cast) and _is_trained(first(cast)):
            own = groups[value(cast).device, value(cast).dtype]
            if sum(value(each).numel() for each in (*own[-1], cast)) > GROUP_ELEMENTS:
                own.append([])
            own[-1].append(cast)
    for group in (group for own in groups.values() for group in own if len(group) > 1):
        edit.move_to(group[0])
        together = edit.emit(cast_together, value(group[0]).dtype, *map(first, group))
        for index, cast in enumerate(group):
            cast.replace_all_uses_with(edit.item(together, index))
        edit.erase(group)


def _is_trained(node: Node) -> bool:
    return "parameter" in node.meta and value(node).is_cuda and isinstance(value(node).numel(), int)
