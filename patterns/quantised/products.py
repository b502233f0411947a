"""Gives our products the 8-bit numbers behind their widened operands."""

from typing import Any

import torch
from torch.fx import Node

from fusedops.ops.library import TYPE_NUMBERS
from fusedops.ops.linear.calls import ADAPTERS
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, calls, first, value
from fusedops.patterns.linear.plain import STORED_ANYHOW, as_ours
from fusedops.patterns.quantised.widened import Widened, widened_behind
from fusedops.refusal import expect


def read_bytes(edit: Edit, product: Node) -> None:
    """_linear(widened(x, x_scale), widened(w, scale))  ->  _linear(x, w, scale0=scale, x_scale=x_scale)

    So too with x as it is, for ATen's linear, and for the siblings' ops.
    """
    edit.start(product)
    if calls(product, aten.linear):
        expect(
            widened_behind(edit, product.args[1]) is not None and value(first(product)).dtype == value(product).dtype
        )
    call = as_ours(edit, product)
    call.require_only(*STORED_ANYHOW, *ADAPTERS)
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
    edit.replace(edit.items_for(product, new))


def _scale(edit: Edit, operand: Widened, dtype: torch.dtype) -> Node:
    return operand.scale if value(operand.scale).dtype == dtype else edit.cast(operand.scale, torch.float32)
