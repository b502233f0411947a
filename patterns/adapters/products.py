"""Gives our products the adapters behind their stand-in weights."""

from typing import Any

from torch.fx import Graph, Node

from fusedops.ops.linear.calls import Adapter
from fusedops.patterns.adapters.stand_in import adapted, stand_in_behind
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, calls, first, value
from fusedops.patterns.linear.plain import STORED_ANYHOW, as_ours
from fusedops.refusal import expect


def read_adapters(edit: Edit, product: Node) -> None:
    """_linear(x, adapted(weight, a, b))  ->  _linear(x, weight, adapter_a0=a, adapter_b0=b)

    So too for ATen's linear, and for the siblings' ops.
    """
    expect(any(map(stand_in_behind, product.all_input_nodes)))
    edit.start(product)
    call = as_ours(edit, product)
    call.require_only(*STORED_ANYHOW)
    changes: dict[str, Any] = {}
    dropped: dict[Node, Node] = {}  # a gate and its `up` may be parts of one layer, and so have one mask
    for index, name in enumerate(call.weight_names()):
        if stand_in := stand_in_behind(getattr(call, name)):
            _, a, _, scale, dropout_p, dtype = stand_in.args
            changes[name], b = _weight_and_b(edit, getattr(call, name))
            if edit.trains:  # elsewhere the op reads them as they lie
                a, b = edit.cast(a, dtype), edit.cast(b, dtype)  # type: ignore[arg-type]
            if dropout_p and stand_in not in dropped:
                dropped[stand_in] = edit.emit(aten.dropout.default, call.x, dropout_p, True)
            changes |= Adapter(dropped.get(stand_in), a, b, scale).named(index)  # type: ignore[arg-type]
    new = call.replace(**changes).emit(edit)
    edit.replace(edit.items_for(product, new))


def _weight_and_b(edit: Edit, node: Node) -> Any:
    if node.target is adapted:
        return node.args[0], node.args[2]
    weight, b = _weight_and_b(edit, first(node))
    if calls(node, aten.slice):
        return edit.emit_on(node, weight), edit.emit_on(node, b)
    return edit.cast(weight, value(node).dtype), b


def erase_stand_ins(graph: Graph) -> None:
    """This raises if one is still read, and so the rewrite is dropped."""
    for node in graph.find_nodes(op="call_function", target=adapted):
        graph.erase_node(node)
