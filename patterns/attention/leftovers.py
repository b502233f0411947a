"""What looks like attention, though no pattern took it for that. The report names each."""

import re
from collections.abc import Callable, Container, Iterable, Iterator

from torch.fx import Graph, Node

from fusedops.internals.graphs import INNER_SOFTMAXES
from fusedops.patterns.attention.products import PRODUCTS
from fusedops.patterns.capture.foreign import name_of
from fusedops.patterns.graph.nodes import CASTS, RESHAPES, aten, calls, is_ours
from fusedops.refusal import Limit, Refusal

REACH = 16  # steps from a softmax to each of its products
LAYERS = (aten.linear, aten.addmm, aten.embedding, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d)
SOFTMAXES = (aten.softmax, *INNER_SOFTMAXES, aten.exp)
USUAL_STEPS = (*CASTS, *RESHAPES, aten.add, aten.sub, aten.mul, aten.div, aten.where, aten.masked_fill, aten.dropout)


def unfused_attention(graph: Graph, reported: Container[Node]) -> Iterator[Refusal]:
    for node in graph.nodes:
        name = name_of(node)
        if node.op != "call_function" or node in reported or is_ours(node):
            continue
        if name == "flex_attention":
            yield Limit("it calls flex_attention with a score_mod or a mask that only Inductor can compile", at=node)
        elif re.search("attention|attn", name):
            where = "on a tensor subclass, or inside torch.func" if "opaque" in node.meta else "directly"
            yield Limit(f"it calls `{name}` {where}", at=node)
        elif calls(node, *SOFTMAXES) and (steps := _between_products(node)) is not None:
            odd = [step for step in steps if not calls(step, *USUAL_STEPS, aten.softmax, aten.tanh)]
            how = f"pass through `{name_of(odd[0])}`, which" if odd else "are arranged in a way that"
            yield Refusal(f"its scores or weights {how} we do not recognise", at=node)


def _between_products(softmax: Node) -> list[Node] | None:
    """The steps from a product of two activations, through the softmax, to another."""
    before, after = (_path(softmax, onward) for onward in (lambda x: x.all_input_nodes, lambda x: x.users))
    normalises = not calls(softmax, aten.exp) or any(calls(user, aten.sum) for user in softmax.users)
    return [*before[::-1], *after[1:]] if before and after and normalises else None


def _path(start: Node, onward: Callable[[Node], Iterable[Node]]) -> list[Node] | None:
    paths, seen = [[start]], {start}
    for path in paths:
        for node in onward(path[-1]):
            if calls(node, *PRODUCTS):
                return path
            ends = calls(node, *LAYERS, *SOFTMAXES) or is_ours(node)
            if node not in seen and node.op == "call_function" and not ends and len(path) < REACH:
                seen.add(node)
                paths.append([*path, node])
    return None
