"""What looks like attention or rotary embedding, though no pattern took it for one. The report names each."""

import operator
import re
from collections.abc import Callable, Container, Iterable, Iterator

from torch.fx import Graph, Node

from fusedops.patterns.foreign import name_of
from fusedops.patterns.nodes import CASTS, PERMUTATIONS, RESHAPES, aten, calls, first, hint, is_tensor, value
from fusedops.patterns.products import PRODUCTS
from fusedops.patterns.refusal import Limit, Refusal

REACH = 16  # steps from a softmax to each of its products, or from a product back to what it rotates
LAYERS = (aten.linear, aten.addmm, aten.embedding, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d)
SOFTMAXES = (aten.softmax, aten._softmax, aten._safe_softmax, aten.exp)
USUAL_STEPS = (*CASTS, *RESHAPES, aten.add, aten.sub, aten.mul, aten.div, aten.where, aten.masked_fill, aten.dropout)
CUTS = (aten.slice, aten.select, aten.narrow, aten.chunk, aten.split, aten.split_with_sizes, aten.unbind)
CHANNEL_MOVES = (*CUTS, aten.flip, aten.roll, aten.index, aten.index_select, aten.gather, aten.matmul)
LAYOUTS = (*RESHAPES, *PERMUTATIONS, aten.squeeze, aten.unsqueeze, aten.contiguous, aten.clone)
MOVES = (*CHANNEL_MOVES, *CASTS, *LAYOUTS, aten.cat, aten.stack, aten.neg, operator.getitem)


def unfused_attention(graph: Graph, reported: Container[Node]) -> Iterator[Refusal]:
    for node in graph.nodes:
        name = name_of(node)
        if node.op != "call_function" or node in reported or getattr(node.target, "namespace", "") == "fusedops":
            continue
        if name == "flex_attention":
            yield Limit("it calls flex_attention, which Inductor compiles", 'use attn_implementation="sdpa"', node)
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
            ends = calls(node, *LAYERS, *SOFTMAXES) or getattr(node.target, "namespace", "") == "fusedops"
            if node not in seen and node.op == "call_function" and not ends and len(path) < REACH:
                seen.add(node)
                paths.append([*path, node])
    return None


def unfused_rotary(graph: Graph, reported: Container[Node]) -> Iterator[Refusal]:
    """One for each tensor whose channels are mixed with each other by tables."""
    rotated: set[Node] = set()
    for node in graph.nodes:
        if calls(node, aten.mul) and any(calls(_before_reshapes(x), aten.view_as_complex) for x in node.args):
            yield Refusal("it turns pairs by a complex product, a spelling that we do not recognise", at=node)
        elif calls(node, aten.add, aten.sub) and all(calls(term, aten.mul) for term in node.args):
            left, right = (_moved_from(term) for term in node.args)  # type: ignore[arg-type]
            common = left & right
            crosses = any(calls(step, *CHANNEL_MOVES) for step in left ^ right)
            if common and crosses and max(common) not in rotated:
                rotated.add(max(common))
                if not any(step in reported for step in (*left, *right, *node.users)):
                    yield Refusal("it turns pairs of channels in a spelling that we do not recognise", at=node)


def _before_reshapes(argument: object) -> object:
    while calls(argument, *RESHAPES, *PERMUTATIONS):
        argument = first(argument)
    return argument


def _moved_from(product: Node) -> set[Node]:
    """The larger of two tensors that are multiplied, and all that its elements were moved from."""
    if not all(map(is_tensor, product.args)):
        return set()
    sizes = [hint(value(x).numel()) for x in product.all_input_nodes]
    found = frontier = {x for x, size in zip(product.all_input_nodes, sizes, strict=True) if size == max(sizes)}
    for _ in range(REACH):
        moves = (node for node in frontier if calls(node, *MOVES))
        frontier = {x for node in moves for x in _moved_inputs(node)}
        found = found | frontier
    return found


def _moved_inputs(move: Node) -> list[Node]:
    return move.all_input_nodes if calls(move, aten.cat, aten.stack) else move.all_input_nodes[:1]
