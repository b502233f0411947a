"""What looks like rotary embedding, though no pattern took it for that. The report names each."""

import operator
from collections.abc import Container, Iterator

from torch.fx import Graph, Node

from fusedops.patterns.graph.nodes import CASTS, PERMUTATIONS, RESHAPES, aten, calls, first, hint, is_tensor, value
from fusedops.patterns.graph.per_row import PIECES
from fusedops.refusal import Refusal

REACH = 16  # steps from a product back to what it rotates
CHANNEL_MOVES = (*PIECES, aten.flip, aten.roll, aten.index, aten.index_select, aten.gather, aten.matmul)
LAYOUTS = (*RESHAPES, *PERMUTATIONS, aten.squeeze, aten.unsqueeze, aten.contiguous, aten.clone)
MOVES = (*CHANNEL_MOVES, *CASTS, *LAYOUTS, aten.cat, aten.stack, aten.neg, operator.getitem)


def unfused_rotary(graph: Graph, reported: Container[Node]) -> Iterator[Refusal]:
    """A near miss for each tensor whose channels are mixed with each other by tables."""
    rotated: set[Node] = set()
    for node in graph.nodes:
        if calls(node, aten.mul) and any(calls(_before_reshapes(x), aten.view_as_complex) for x in node.args):
            if not any(step in reported for step in _onwards(node)):
                yield Refusal("it turns pairs by a complex product, in a spelling that we do not recognise", at=node)
        elif calls(node, aten.add, aten.sub) and all(calls(term, aten.mul) for term in node.args):
            left, right = (_moved_from(term) for term in node.args)  # type: ignore[arg-type]
            common = left & right
            crosses = any(calls(step, *CHANNEL_MOVES, operator.getitem) for step in left ^ right)
            if common and crosses and max(common) not in rotated:
                rotated.add(max(common))
                if not any(step in reported for step in _onwards(node)):
                    yield Refusal("it turns pairs of channels in a spelling that we do not recognise", at=node)


def _before_reshapes(argument: object) -> object:
    while calls(argument, *RESHAPES, *PERMUTATIONS):
        argument = first(argument)
    return argument


def _onwards(node: Node, depth: int = 4) -> Iterator[Node]:
    """The nodes at which a rotation with this node in it could end."""
    yield node
    for user in node.users if depth else ():
        if calls(user, *MOVES, aten.view_as_real):
            yield from _onwards(user, depth - 1)


def _moved_from(product: Node) -> set[Node]:
    """The tensor that a smaller one is broadcast over, and all that its elements were moved from."""
    if not all(map(is_tensor, product.args)):
        return set()
    whole = hint(value(product).numel())
    found = frontier = {x for x in product.all_input_nodes if hint(value(x).numel()) == whole}
    if len(found) != 1:  # an outer product, or a gate
        return set()
    for _ in range(REACH):
        moves = (node for node in frontier if calls(node, *MOVES))
        frontier = {x for node in moves for x in _moved_inputs(node)}
        found = found | frontier
    return found


def _moved_inputs(move: Node) -> list[Node]:
    return move.all_input_nodes if calls(move, aten.cat, aten.stack) else move.all_input_nodes[:1]
