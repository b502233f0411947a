"""What Inductor must not do to the joint graph of forward and backward, which it makes after our rewrite."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fusedops.internals.inductor import REGION_BUDGET, partitioner_config
from fusedops.patterns.graph.nodes import arguments, aten, calls, is_last_axis, is_tensor

HIDDEN = "fusedops_hidden_exp"
LEAST_BUDGET = 1e-9  # at 0 the partitioner saves the inputs alone, whatever a node asks for


def hide_softmaxes(graph: Graph, everywhere: bool) -> None:
    """Inductor's attention patterns do not compare axes, and so take graphs that are no attention.

    They look for `aten.exp`, so while they run it is spelled `prims.exp`: over any axis but the last, or `everywhere`.
    """
    for node in graph.find_nodes(op="call_function", target=aten.exp.default):
        sums = (arguments(user).get("dim") for user in node.users if calls(user, aten.sum))
        if any(everywhere or not is_last_axis(axes, node) for axes in sums):
            node.target, node.meta[HIDDEN] = torch.ops.prims.exp.default, True


def show_softmaxes(graph: Graph) -> None:
    for node in graph.nodes:
        if node.meta.pop(HIDDEN, False):
            node.target = aten.exp.default


def keep_random_draws(graph: Graph) -> None:
    """Under a memory budget the backward would draw dropout's seeds again, and so get other masks."""
    draws = list(filter(_draws, graph.nodes))
    nodes = list(_with_subgraphs(graph)) if draws else []
    regional = next((node.meta["custom"][REGION_BUDGET] for node in nodes if _is_in_region(node)), None)
    older = next((node.meta["memory_budget"] for node in nodes if "memory_budget" in node.meta), None)
    budget = next(each for each in (regional, older, partitioner_config.activation_memory_budget) if each is not None)
    for draw in draws if regional is not None else ():  # a region must cover every node, and Inductor's seeds are new
        draw.meta["custom"] = draw.meta.get("custom", {}) | {REGION_BUDGET: regional}
    if budget == 1 and not partitioner_config.aggressive_recomputation:
        return
    for draw in draws:
        _keep(draw)
    for node in _with_subgraphs(graph) if budget == 0 else ():
        node.meta["memory_budget"] = LEAST_BUDGET
        if _is_in_region(node) and node.meta["custom"][REGION_BUDGET] == 0:
            node.meta["custom"] = node.meta["custom"] | {REGION_BUDGET: LEAST_BUDGET}


def _keep(draw: Node) -> None:
    """The partitioner can be told to save only what the forward reads.

    An op with a result for the backward alone is marked as a checkpoint would mark it: torch replays its generator.
    """
    if not isinstance(draw.meta.get("val"), tuple):
        nodes, policy = [draw], CheckpointPolicy.MUST_SAVE
    elif late := [item for item in draw.users if item.users and all(map(_is_backward, item.users))]:
        nodes, policy = [draw, *late], CheckpointPolicy.MUST_RECOMPUTE
    else:
        nodes, policy = list(_results(draw)), CheckpointPolicy.MUST_SAVE
    for node in nodes:
        node.meta["recompute"] = policy


def _results(draw: Node) -> Iterator[Node]:
    """Copies each result, since the partitioner cannot be told to save a tuple or its items. Inductor drops them."""
    for item in list(draw.users):
        if is_tensor(item):
            readers = list(item.users)
            with item.graph.inserting_after(item):
                copy = item.graph.call_function(aten.clone.default, (item,))
            copy.meta = dict(item.meta)
            for reader in readers:
                reader.replace_input_with(item, copy)
            yield copy


def _is_in_region(node: Node) -> bool:
    return REGION_BUDGET in node.meta.get("custom", {})


def _draws(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and arguments(node).get("dropout_p") != 0 and not _is_backward(node)


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _with_subgraphs(graph: Graph) -> Iterator[Node]:
    yield from graph.nodes
    module: Any = graph.owning_module
    for inner in module.modules():
        if isinstance(inner, GraphModule) and inner.graph is not graph:
            yield from inner.graph.nodes
