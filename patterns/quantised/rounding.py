"""The rounding of a norm's rows to FP8, taken into the norm."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fusedops.ops.library import native
from fusedops.ops.norm.calls import AddNormCall, Float8NormCall, NormCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    CASTS,
    RESHAPES,
    arguments,
    aten,
    before_widening,
    calls,
    first,
    is_cast,
    is_last_axis,
    is_plain,
    is_written,
    number,
    same_shape,
    value,
)
from fusedops.patterns.norm.joins import norm_results
from fusedops.patterns.quantised.widened import before_regrouping
from fusedops.refusal import Refusal, expect

LARGEST = torch.finfo(torch.float8_e4m3fn).max


def join_rounding(edit: Edit, cast: Node) -> None:
    """y = _norm(x), scale = amax(abs(y)) / 448, to_fp8(clamp(y / scale))  ->  numbers, scale, _ = _norm_float8(x)"""
    expect(calls(cast, *CASTS) and value(cast).dtype == torch.float8_e4m3fn and calls(first(cast), aten.clamp))
    bounds = arguments(first(cast))
    quotient = bounds["self"]
    expect((number(bounds["min"]), number(bounds["max"])) == (-LARGEST, LARGEST))
    expect(calls(quotient, aten.div) and is_plain(quotient) and value(quotient).dtype == torch.float32)
    y, scale = _source(quotient.args[0]), quotient.args[1]
    fused = first(y) if calls(y, operator.getitem) else y
    expect(calls(fused, NormCall.op, AddNormCall.op) and norm_results(fused).get(0) is y)
    expect(isinstance(scale, Node) and same_shape(value(scale).shape, [*value(cast).shape[:-1], 1]))
    rounds_scale, lifts_zero, scales = _scaling(scale, y)

    call, results, width = NormCall.of(fused), norm_results(fused), value(y).shape[-1]
    card = edit.start(fused)
    expect((card is None or card.arch == 90) and isinstance(width, int) and width % native.FLOAT8_STEP == 0)
    expect(not is_written(y, cast, *scales))
    joined = call.to(Float8NormCall, rounds_scale=rounds_scale, lifts_zero=lifts_zero).emit(edit)
    new = {cast: 0} | dict.fromkeys(scales, 1) | ({results[1]: 2} if 1 in results else {})
    shaped = {old: _shaped_like(edit, edit.item(joined, index), old) for old, index in new.items()}
    edit.replace(shaped, [y], Refusal("the norm is read elsewhere too"))


def _source(node: Any) -> Node:
    """Sees through what changes neither a row nor its values."""
    expect(isinstance(node, Node))
    while (before := before_regrouping(before_widening(node))) is not node:
        node = before
    return node


def _scaling(scale: Node, y: Node) -> tuple[bool, bool, list[Node]]:
    """Whether the scale is rounded, whether a zero is lifted, and the nodes that hold the scale in fp32."""
    holders = []
    while calls(scale, *RESHAPES, aten.unsqueeze) or (is_cast(scale) and value(scale).dtype == torch.float32):
        holders += [scale] * (value(scale).dtype == torch.float32)
        scale = first(scale)
    expect(calls(scale, aten.div) and is_plain(scale) and number(scale.args[1]) == LARGEST)
    expect(value(scale).dtype in (torch.float32, value(y).dtype))
    largest = first(scale)
    if lifts_zero := calls(largest, aten.where):
        test, largest, one = largest.args
        expect(calls(test, aten.gt) and first(test) is largest and number(test.args[1]) == 0)
        expect(calls(one, aten.ones_like) or number(one) == 1)
    expect(calls(largest, aten.amax) and is_last_axis(arguments(largest)["dim"], first(largest)))
    expect(calls(first(largest), aten.abs) and _source(first(first(largest))) is y)
    holders += [scale] * (value(scale).dtype == torch.float32)
    return value(scale).dtype != torch.float32, lifts_zero, holders


def _shaped_like(edit: Edit, new: Node, old: Node) -> Node:
    shape = value(old).shape
    return new if same_shape(value(new).shape, shape) else edit.emit(aten.reshape.default, new, edit.shape(shape))
