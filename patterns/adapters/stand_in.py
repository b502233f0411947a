"""The weight that stands for a layer's own and its adapter."""

import torch
from torch import Tensor
from torch.fx import Node

from fusedops.patterns.graph.nodes import CASTS, aten, calls, first


def adapted(weight: Tensor, a: Tensor, b: Tensor, scale: float, dropout_p: float, dtype: torch.dtype) -> Tensor:
    """`weight + scale * b @ a`, where a's input has dropout and both its products have this type. It is never run."""
    return torch.empty_like(weight)


def stand_in_behind(weight: object) -> Node | None:
    """Sees through what patterns make of a weight: a cast, and a range of its outputs."""
    while calls(weight, *CASTS, aten.slice):
        weight = first(weight)
    return weight if isinstance(weight, Node) and weight.target is adapted else None


def drops_inputs(product: Node) -> bool:
    return any(node and node.args[4] for node in map(stand_in_behind, product.all_input_nodes))
