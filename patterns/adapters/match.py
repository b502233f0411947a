"""Finds the layers that have a low-rank adapter, however it is spelled."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fusedops.patterns.adapters.stand_in import adapted, stand_in_behind
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.guards import assuming_only_settings
from fusedops.patterns.graph.nodes import (
    FLOATS,
    RESHAPES,
    arguments,
    aten,
    before_casts,
    calls,
    cuts_gradient,
    dropout_rate,
    first,
    is_cast,
    is_plain,
    is_tensor,
    is_written,
    number,
    operands,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.graph.writes import has_dropout
from fusedops.patterns.linear.match import Projection, projection_behind
from fusedops.patterns.quantised.widened import before_regrouping, before_turn
from fusedops.refusal import NoMatch, Refusal, expect


@dataclass
class Update:
    """The way back from what an adapter adds to its input."""

    steps: list[Node] = field(default_factory=list)
    factors: list[tuple[Any, Any]] = field(default_factory=list)  # each with its op, which multiplies or divides

    def before_factors(self, node: Node) -> Node:
        """Sees through casts, reshapes of the rows, and scaling by one number."""
        while True:
            pairs = [node.args] if calls(node, aten.div) and is_plain(node) else operands(node, aten.mul)
            scaled: Any = next((pair for pair in pairs if _is_number(pair[1]) and not _is_number(pair[0])), None)
            if scaled:
                self.factors.append((node.target, scaled[1]))
            elif not is_cast(node) and not _regroups(node):
                return node
            self.steps.append(node)
            node = scaled[0] if scaled else first(node)

    def product(self, node: Node) -> Projection:
        layer = expect(projection_behind(self.before_factors(node)))
        expect(layer.bias is None and layer.outputs is None and not layer.reshapes)
        self.steps.append(layer.product)
        return layer


def spell_adapter(edit: Edit, total: Node) -> None:
    """linear(x, weight, bias) + scale * linear(linear(dropout(x), a), b)  ->  linear(x, adapted(weight, a, b), bias)"""
    expect(all(map(is_tensor, total.args)) and not edit.enters_inference_mode)
    alpha = arguments(total)["alpha"]
    for base, added in operands(total, aten.add) if is_plain(total) else [total.args[:2]]:
        try:
            return _spell(edit, total, base, added, Update(factors=[(aten.mul.Tensor, alpha)]))  # type: ignore[arg-type]
        except NoMatch:
            continue
    raise NoMatch


def _spell(edit: Edit, total: Node, base: Node, added: Node, update: Update) -> None:
    expect(same_shape(value(base).shape, value(added).shape))
    up = update.product(added)
    down = update.product(up.x)
    layer, private = expect(projection_behind(before_casts(base))), list(update.steps)
    x, dtype = _rows_like(layer, total), value(layer.product).dtype
    source, dropout = _origin(down.x), None
    if calls(source, aten.dropout) and has_dropout(source) and source is not _origin(x):
        dropout, source = source, _origin(first(source))
        private.append(dropout)
    expect(source is _origin(x) and layer.outputs is None)
    y = total if value(total).dtype == dtype else sole_user(total)
    if y is None or value(y).dtype != dtype or not (y is total or is_cast(y)):
        raise NoMatch
    layers = layer, down, up
    expect(not is_written(x, source, *(node for each in layers for node in each.product.all_input_nodes)))
    expect(stand_in_behind(layer.weight) is None and all(value(each.product).dtype in FLOATS for each in layers))

    edit.start(y)
    card_of(layer.product)
    expect(all(edit.has_modes_of(each.product) for each in layers))
    weight, a, b = (_by_output(edit, each) for each in layers)
    scale = 1.0
    for op, factor in update.factors:
        with assuming_only_settings(0):
            constant = number(factor)
        if constant:
            scale = scale / constant if op.overloadpacket is aten.div else scale * constant
        else:  # one that may change, and so should cause no recompile
            a = edit.emit_once(op, a, factor)
    rate = dropout_rate(arguments(dropout)["p"]) if dropout else 0.0
    stand_in = edit.emit_once(adapted, weight, a, b, scale, rate, value(down.product).dtype)
    linear = edit.emit_under(layer.product, aten.linear.default, x, stand_in, edit.vector(layer.bias))
    edit.replace({y: linear}, [layer.product, *private], Refusal("a part of its adapter is read elsewhere too"))


def _by_output(edit: Edit, layer: Projection) -> Node:
    """The weight as [outputs, inputs], as early in the graph as it can be had, so that siblings can be joined."""
    weight, is_turned = before_turn(layer.weight)
    return weight if is_turned == layer.transposed else edit.emit_once(aten.t.default, weight)


def _origin(x: Node) -> Node:
    """Sees through casts, and reshapes of the rows, that pass a gradient on."""
    while (is_cast(x) or _regroups(x)) and not cuts_gradient(x):
        x = first(x)
    return x


def _regroups(node: Node) -> bool:
    return calls(node, *RESHAPES) and before_regrouping(node) is not node


def _rows_like(layer: Projection, result: Node) -> Node:
    """The layer's x, from before a reshape that the result has undone."""
    for x in layer.x, before_regrouping(layer.x):
        if same_shape([*value(x).shape[:-1], value(layer.product).shape[-1]], value(result).shape):
            return x
    raise NoMatch


def _is_number(argument: object) -> bool:
    return not is_tensor(argument) or value(argument).dim() == 0
