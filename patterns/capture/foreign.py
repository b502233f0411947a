"""The parts of a graph that the patterns cannot see into: tensor subclasses, sparse tensors and torch.func."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusedops.internals.dispatch import is_wrapped_by_torch_func, tree_leaves
from fusedops.internals.graphs import ENTER_TRANSFORM, LEAVE_TRANSFORM
from fusedops.internals.tracing import FakeTensor

IN_PLACE = (
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv, operator.imod, operator.ipow),
    *(operator.iand, operator.ior, operator.ixor, operator.ilshift, operator.irshift, operator.setitem),
)


def name_of(node: Node) -> str:
    """The name of the function, method or op that a node calls."""
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target))


def is_wrapped(value: object) -> bool:
    return isinstance(value, Tensor) and is_wrapped_by_torch_func(value)


def has_foreign(values: Any) -> bool:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return any(is_wrapped(x) or not isinstance(x, FakeTensor) or x.layout != torch.strided for x in tensors)


def writes(node: Node) -> bool:
    """Whether the call writes in place. Its name says so, by torch's convention, which a subclass keeps too."""
    name = name_of(node)
    by_name = (name.endswith("_") and not name.endswith("__")) or name.strip("_") in (op.__name__ for op in IN_PLACE)
    return node.op.startswith("call_") and (by_name or bool(node.kwargs.get("inplace")) or "out" in node.kwargs)


def transforms(graph: Graph) -> Iterator[list[Node]]:
    """The nodes of each outermost `vmap`, `grad` or `jvp`."""
    depth = 0
    region: list[Node] = []
    for node in graph.nodes:
        depth += name_of(node).endswith(ENTER_TRANSFORM)
        if depth:
            region.append(node)
        depth -= name_of(node).endswith(LEAVE_TRANSFORM)
        if region and not depth:
            yield region
            region = []


def effect_of(region: list[Node]) -> str:
    """What a transform's nodes may do to the tensors that it wraps."""
    return "writes" if any(map(writes, region)) else "views"
