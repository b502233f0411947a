"""Undoes the expansion of a mask or a bias, which the kernels broadcast themselves."""

from functools import cache

from torch.fx import Node, map_arg

from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, calls, first, is_tensor, is_written, may_need_gradient, value

ELEMENTWISE = (
    *(aten.to, aten.add, aten.sub, aten.rsub, aten.mul, aten.neg, aten.masked_fill, aten.where),
    *(aten.eq, aten.ne, aten.logical_not, aten.bitwise_not),
)
MAX_DEPTH = 8


def unexpanded(node: Node) -> Node:
    while calls(node, aten.expand, aten.contiguous, aten.clone) and not is_written(node, first(node)):
        node = first(node)
    return node


def computed_unexpanded(edit: Edit, bias: Node) -> Node:
    """f(x.expand(...))  ->  f(x), for elementwise f

    transformers 4 expands a padding mask over the queries first, and then makes a bias of it.
    """

    @cache
    def narrowed(node: Node, depth: int) -> Node:
        if not is_tensor(node):
            return node
        source = unexpanded(node)
        if value(source).dim() == 0:  # which would take part in type promotion as a number does
            return node
        if depth == 0 or not _can_repeat(source):
            return source
        operands = map_arg(source.args, lambda operand: narrowed(operand, depth - 1))
        return source if operands == source.args else edit.emit_once(source.target, *operands)

    return narrowed(unexpanded(bias), MAX_DEPTH)


def _can_repeat(node: Node) -> bool:
    is_elementwise = calls(node, *ELEMENTWISE) and is_tensor(node) and not node.kwargs
    return is_elementwise and not is_written(node, *node.all_input_nodes) and not may_need_gradient(node)
