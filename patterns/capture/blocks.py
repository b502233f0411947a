"""Checkpointed blocks, opened so that packing can see through them, and closed again afterwards.

An open block's nodes stand in the graph between `enter_block` and `leave_block`. Each of its results passes through an
alias, which no pattern looks through, so that nothing more is saved across its edge.
"""

import operator
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusedops.ops.attention.calls import KeptRowsCall
from fusedops.ops.sharding import has_shards
from fusedops.patterns.capture.foreign import transforms
from fusedops.patterns.capture.shards import example
from fusedops.patterns.graph.nodes import aten, calls

CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def enter_block(body: str, **options: Any) -> None:
    """Holds the name of Dynamo's body, and the checkpoint's keyword arguments."""


def leave_block() -> None:
    pass


def can_open(body: GraphModule) -> bool:
    """Not if it has graphs, transforms or DTensors of its own, which the retrace handles graph by graph."""
    is_nested = any(node.op in ("get_attr", "call_module") for node in body.graph.nodes) or any(transforms(body.graph))
    return not is_nested and not has_shards([example(node) for node in body.graph.nodes])


def close_blocks(module: GraphModule) -> None:
    graph = module.graph
    for number, start in enumerate(graph.find_nodes(op="call_function", target=enter_block)):
        nodes = [start.next]
        while nodes[-1].target is not leave_block:
            nodes.append(nodes[-1].next)
        end = nodes.pop()
        if nodes := _after_kept_rows(nodes):
            inside = set(nodes)
            inputs = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
            results = [node for node in nodes if not inside.issuperset(node.users)]
            body = _copy(inputs, nodes, results)
            body.meta = dict(getattr(module, str(start.args[0])).meta)  # with any policy of the user's
            module.add_submodule(name := f"packed_block_{number}", body)
            with graph.inserting_before(end):
                call = graph.call_function(CHECKPOINT, (graph.get_attr(name), *inputs), start.kwargs)
                call.meta["example_value"] = tuple(map(example, results))
                for index, result in enumerate(results):
                    item = graph.call_function(operator.getitem, (call, index))
                    item.meta = dict(result.meta)
                    result.replace_all_uses_with(item)
        for node in (end, *reversed(nodes), start):
            graph.erase_node(node)


def _after_kept_rows(nodes: list[Node]) -> list[Node]:
    """The rows are counted once, so the first block starts after that. What comes before it only reads the mask."""
    counting = {node for node in nodes if calls(node, KeptRowsCall.op)}
    for node in nodes:
        if calls(node, operator.getitem, aten.sym_size) and node.args[0] in counting:
            counting.add(node)
    return list(takewhile(lambda node: node not in counting, reversed(nodes)))[::-1]


def _copy(inputs: list[Node], nodes: list[Node], results: list[Node]) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta["example_value"] = example(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return GraphModule({}, graph)
