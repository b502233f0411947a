"""Recognises the gate between an expert's two products by what it computes."""

from typing import Any

from torch.fx import Node

from fusedops.patterns.graph.guards import tentative_guards
from fusedops.patterns.graph.nodes import (
    arguments,
    aten,
    before_casts,
    calls,
    channel_range,
    first,
    is_tensor,
    number,
    number_of,
    operands,
    value,
)
from fusedops.patterns.linear.activations import activation_of
from fusedops.refusal import NoMatch, Refusal, expect


def known_gate(product: Node, inner: Node) -> dict[str, Any] | None:
    """The op's arguments, if `inner` is a plain activation of the product or the gate that `fusedops.experts` has."""
    product, inner = before_casts(product), before_casts(inner)
    options = [pair for pair in operands(inner, aten.mul) if all(map(is_tensor, pair))]
    for activated, factor in [(inner, None), *options]:
        try:
            with tentative_guards():
                if factor is None:
                    return {"activation": _activation(product, inner)}
                return _gated(product, before_casts(activated), before_casts(factor))
        except (NoMatch, Refusal):
            continue
    return None


def _activation(x: Node, result: Node) -> str:
    name, found = activation_of(x)
    expect(found is result)
    return name


def _gated(product: Node, activated: Node, factor: Node) -> dict[str, Any]:
    up_offset = 0.0
    for own, other in operands(factor, aten.add):
        if (constant := number(other)) is not None:
            factor, up_offset = before_casts(own), constant
    up, lowest, limit = _unclamped(factor)
    expect(limit is lowest is None or (limit is not None and limit > 0 and lowest == -limit))

    source = _input_of(activated)
    gate, gate_lowest, gate_limit = _unclamped(source)
    expect(gate_lowest is None and gate_limit == limit)
    parts = [expect(channel_range(each)) for each in (gate, up)]
    columns = range(number_of(value(product).shape[-1]))
    halves, alternating = [columns[: len(columns) // 2], columns[len(columns) // 2 :]], [columns[::2], columns[1::2]]
    taken = [channels for whole, channels in parts if before_casts(whole) is product]
    expect(taken in (halves, alternating) and len(columns) % 2 == 0)
    name = _activation(source, activated)
    return {"activation": name, "interleaved": taken != halves, "limit": limit or 0.0, "up_offset": up_offset}


def _input_of(activated: Node) -> Node:
    """The first clamp or slice on the way back. `activation_of` then proves that nothing else enters."""
    node = activated
    while not calls(node, aten.clamp, aten.clamp_max) and not channel_range(node):
        earlier = (x for x in node.all_input_nodes if is_tensor(x) and value(x).dim() > 0)
        node = expect(next(earlier, None))
    return node


def _unclamped(node: Node) -> tuple[Node, float | None, float | None]:
    if not calls(node, aten.clamp, aten.clamp_max):
        return node, None, None
    bounds = [arguments(node).get(name) for name in ("min", "max")]
    lowest, highest = map(number, bounds)
    expect([x is None for x in bounds] == [lowest is None, highest is None])
    return before_casts(first(node)), lowest, highest
