"""Joins across two ops' gradients, which meet only in the joint graph of forward and backward."""

from typing import Any

from torch.fx import Graph, Node

from fusedops.ops.linear.training_calls import ActivationBackwardCall, InputGradientCall
from fusedops.patterns.graph.nodes import aten, calls, first, sole_user, value
from fusedops.patterns.linear.plain import runs_on_hopper

LEAST_DEPTH, LEAST_GATED_DEPTH = 768, 1024  # a shorter product cannot hide its epilogue


def join_activation_gradients(graph: Graph) -> None:
    """_linear_activation_backward(dy @ weight, before)  ->  _linear_activation_backward(dy, before, weight=weight)"""
    for node in graph.find_nodes(op="call_function", target=ActivationBackwardCall.overload):
        call, way = ActivationBackwardCall.of(node), [node]
        if not call.has_only("dy", "before", "up", "activation") or not runs_on_hopper(call.before):
            continue
        source = call.dy
        while sole_user(source) is way[-1] and calls(source, aten.view, aten.reshape):
            way.append(source)
            source = first(source)
        operands = _operands(source) if sole_user(source) is way[-1] else None
        if operands and call.names_of(call.dy) == {"dy"} and _suits(value(operands["weight"]), call):
            call.replace(**operands).write_to(node)
            for old in (*way[1:], source):
                graph.erase_node(old)


def _operands(product: Node) -> dict[str, Any] | None:
    if product.target is aten.mm.default:
        return {"dy": product.args[0], "weight": product.args[1]}
    call = InputGradientCall.of(product) if calls(product, InputGradientCall.op) else None
    if call is None or not call.has_only("dy0", "weight0", "dy1", "weight1"):
        return None
    return {"dy": call.dy0, "weight": call.weight0, "dy1": call.dy1, "weight1": call.weight1}


def _suits(weight: Any, call: ActivationBackwardCall) -> bool:
    before, least = value(call.before), LEAST_DEPTH if call.up is None else LEAST_GATED_DEPTH
    is_fixed = all(isinstance(size, int) for size in (*weight.shape, before.shape[-1]))
    return is_fixed and weight.shape[0] >= least and weight.shape[1] == before.shape[-1]
