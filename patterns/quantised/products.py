"""Gives our products the 8-bit numbers behind their widened operands."""

from typing import Any

import torch
from torch.fx import Node

from fusedops.ops.call import Call
from fusedops.ops.library import TYPE_NUMBERS
from fusedops.ops.linear.calls import SIBLING_LAYERS, LinearCall
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.nodes import aten, calls, is_tensor, value
from fusedops.patterns.linear.match import parameters_of, projection_of
from fusedops.patterns.linear.plain import LAYER
from fusedops.patterns.linear.with_rotary import CACHES, HEAD_NORMS
from fusedops.patterns.quantised.widened import Widened, widened_behind
from fusedops.refusal import expect

# None of these cares in which type the operands are stored.
UNDERSTOOD = (
    *(*LAYER, *SIBLING_LAYERS, "residual", "gain", "x_gain", "x_eps", "x_gain_offset"),
    *(*HEAD_NORMS, *CACHES, "cos", "sin", "q_heads", "k_heads"),
)


def read_bytes(edit: Edit, product: Node) -> None:
    """_linear(widened(x, x_scale), widened(w, scale))  ->  _linear(x, w, scale0=scale, x_scale=x_scale)

    So too with x as it is, for ATen's linear, and for the siblings' ops.
    """
    edit.start(product)
    call: Any = _as_ours(edit, product) if calls(product, aten.linear) else Call.of(product)
    call.require_only(*UNDERSTOOD)
    dtype = value(call.x).dtype
    changes: dict[str, Any] = {}
    weights = {name: widened_behind(edit, getattr(call, name)) for name in call.weight_names()}
    for index, (name, weight) in enumerate(weights.items()):
        if weight:
            changes |= {name: weight.numbers, f"scale{index}": _scale(edit, weight, dtype)}
    expect(bool(changes))

    is_normalised = call.set_arguments().keys() & {"gain", "x_gain"}
    x = None if is_normalised else widened_behind(edit, call.x)
    if x and all(each and value(each.numbers).dtype == torch.float8_e4m3fn for each in (x, *weights.values())):
        changes |= {"x": x.numbers, "x_scale": _scale(edit, x, dtype), "dtype": TYPE_NUMBERS.index(dtype)}
        changes |= {"fast_sums": all(each and each.has_fast_sums for each in weights.values())}
    new = call.replace(**changes).emit(edit)
    edit.replace({product: new} if is_tensor(product) else edit.items_for(product, new))


def _as_ours(edit: Edit, linear: Node) -> LinearCall:
    layer = projection_of(linear)
    expect(widened_behind(edit, layer.weight) is not None and value(layer.x).dtype == value(linear).dtype)
    card_of(linear)
    weight, bias = parameters_of(edit, layer, value(linear).dtype)
    return LinearCall(x=layer.x, weight=weight, bias=bias)


def _scale(edit: Edit, operand: Widened, dtype: torch.dtype) -> Node:
    return operand.scale if value(operand.scale).dtype == dtype else edit.cast(operand.scale, torch.float32)
