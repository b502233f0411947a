"""Our ops choose their results' strides. This finds out whether the rest of the graph could tell."""

import heapq
import operator
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.internals.dispatch import OpOverload, no_autocast, schema_of, tree_leaves
from fusedops.internals.graphs import UNSAFE_VIEW
from fusedops.internals.tracing import FakeTensor, disable_fake_tensor_cache, enable_python_dispatcher
from fusedops.patterns.graph.nodes import aten, calls, first, is_opaque, is_written
from fusedops.patterns.graph.writes import share_memory, storages, written_inputs

READS_STRIDES = (
    aten.as_strided,
    aten.as_strided_copy,
    aten.as_strided_scatter,
    aten.sym_stride,
    aten.view_as_complex,
    aten.view.dtype,
)
IGNORES_STRIDES = (aten.linear, aten.matmul, aten.addmm, aten.mm, aten.bmm)
VIEWS_OR_FAILS = (aten.view, aten.view_as, UNSAFE_VIEW)


def evaluate(
    target: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    instead: Mapping[Node, Any] = {},
    mode: Any = None,
    autocast: Mapping[str, torch.dtype] = {},
) -> Any:
    """Runs an op on its arguments' fake values, taking some of them from `instead`."""
    args, kwargs = map_arg((args, kwargs), lambda node: instead.get(node, node.meta.get("val")))
    mode = mode or next(leaf.fake_mode for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor))
    with mode, enable_python_dispatcher(), torch.no_grad(), no_autocast(), ExitStack() as stack:
        if mode.shape_env is not None and mode.shape_env.var_to_range:
            # AOTAutograd traces the nodes that are kept, and guards on those. A cached result would hide its guards.
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(disable_fake_tensor_cache(mode))
        for device, dtype in autocast.items():
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        return target(*args, **kwargs)


def same_layout(a: Any, b: Any) -> bool:
    """Whether two results of one shape, or two lists of them, have the same strides."""
    return all(
        statically_known_true(size == 1) or statically_known_true(ours == theirs)
        for x, y in zip(tree_leaves(a), tree_leaves(b), strict=True)
        if isinstance(x, Tensor)
        for size, ours, theirs in zip(x.shape, x.stride(), y.stride(), strict=True)
    )


def follow_layout(node: Node, result: Tensor) -> dict[Node, Any] | None:
    """The values that change downstream if `node` gives `result`, or None if the new strides would show."""
    changed: dict[Node, Any] = {}
    pending, seen = [node], {node}
    while pending:
        current = heapq.heappop(pending)
        new = result if current is node else _rerun(current, changed)
        if new is None:
            return None
        if same_layout(new, current.meta["val"]):
            continue
        if is_written(current):
            return None
        changed[current] = new
        for user in current.users.keys() - seen:
            seen.add(user)
            if not calls(user, *IGNORES_STRIDES):
                heapq.heappush(pending, user)
    return changed


def _rerun(node: Node, changed: Mapping[Node, Any]) -> Any:
    """The node's result under the new strides, or None if its meaning might depend on them."""
    # Another library's kernel may count on a `contiguous()` that did nothing, and so was dropped.
    transparent = getattr(node.target, "namespace", "") in ("aten", "fusedops") or node.target is operator.getitem
    # Whether a reshape is a view or a copy depends on the strides, and matters once either end is written.
    if not transparent or is_opaque(node) or calls(node, *READS_STRIDES) or written_inputs(node) or is_written(node):
        return None
    if not calls(node, *VIEWS_OR_FAILS):
        return evaluate(node.target, node.args, node.kwargs, changed)
    source = changed.get(first(node), first(node).meta["val"])
    result = evaluate(aten.reshape.default, (source, node.meta["val"].shape), {})
    return result if share_memory(result, source) else None


def refresh_aliases(graph: Graph) -> None:
    """A replacement leaves the views after it with the old result's fake memory. This gives them the new one's."""
    for node in graph.nodes:
        if _may_alias(node) and storages(node) and not storages(node) <= storages(first(node)):
            node.meta["val"] = evaluate(node.target, node.args, node.kwargs)


def _may_alias(node: Node) -> bool:
    if is_opaque(node):
        return False
    if not isinstance(node.target, OpOverload):
        return node.target is operator.getitem and isinstance(first(node), Node)
    returns_alias = any(result.alias_info for result in schema_of(node.target).returns)
    repeatable = torch.Tag.inplace_view not in node.target.tags and not node.meta.get("unbacked_bindings")
    return returns_alias and repeatable and bool(node.args) and isinstance(first(node), Node)


def axis_order(tensor: Tensor) -> list[int]:
    """The axes, from the largest stride to the smallest."""
    strides = [stride if isinstance(stride, int) else stride.node.hint or 2**62 for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
