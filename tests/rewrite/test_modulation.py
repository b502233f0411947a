"""Norms whose gain and shift differ by sample or by token (adaLN), and residual adds with a gate or a layer scale."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedops.ops.norm.calls import NormCall
from tests.accuracy import assert_accurate, gradients, widen
from tests.rewrite.harness import Rewritten, check, wide
from tests.tensors import random

SIDE = 8  # of every axis, so that no shape check can stand in for reading the graph
SHAPES = {
    "channel": (SIDE,),
    "sample": (SIDE, 1, 1, SIDE),
    "position": (SIDE, SIDE),
    "sample and frame": (SIDE, SIDE, 1, SIDE),
    "sample and position": (SIDE, 1, SIDE, SIDE),
    "token": (SIDE, SIDE, SIDE, SIDE),
}


def operands(device, dtype, shape):
    make = partial(random, device=device, dtype=dtype)
    return *make(2, *SHAPES["token"]), *make(3, *shape), *make(2, SIDE)


def as_in_flux(x, residual, gate, scale, shift, *_):
    total = residual + gate * x
    return F.layer_norm(total, [SIDE]) * (1 + scale) + shift, total


def as_in_wan(x, residual, gate, scale, shift, *_):
    total = (wide(residual) + x * wide(gate)).type_as(x)
    return (F.layer_norm(wide(total), [SIDE]) * (1 + wide(scale)) + wide(shift)).type_as(x), total


def with_a_gain(x, residual, gate, scale, shift, weight, bias):
    return F.layer_norm(x * gate + residual, [SIDE], weight, bias) * (1 + scale) + shift


def scaled_rms(x, residual, gate, scale, _shift, weight, _bias):
    return F.rms_norm(x * gate + residual, [SIDE], weight, 1e-6) * scale


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("by", SHAPES)
@pytest.mark.parametrize("block", [as_in_flux, as_in_wan])
def test_one_pass_makes_it_all(device, dtype, block, by, dynamic):
    graph = check(block, *operands(device, dtype, SHAPES[by]), norm=1, dynamic=dynamic)
    assert len(graph.calls("_add_norm")) == 1 and not any(map(graph.calls, ("mul", "add", "to")))


@pytest.mark.parametrize("by", SHAPES)
@pytest.mark.parametrize("block", [with_a_gain, scaled_rms])
def test_a_small_modulation_is_folded_into_the_gain(device, dtype, block, by):
    call = NormCall.of(check(block, *operands(device, dtype, SHAPES[by]), norm=1).calls("_norm")[0])
    assert call.gate is not None and (call.scale is None) == (by == "token")


@pytest.mark.parametrize("by", SHAPES)
@pytest.mark.parametrize("block", [as_in_flux, as_in_wan, with_a_gain, scaled_rms])
@torch.enable_grad()
def test_gradients(device, dtype, block, by):
    inputs, backend = operands(device, dtype, SHAPES[by]), Rewritten()
    actual = gradients(torch.compile(block, backend=backend, fullgraph=True), *inputs)
    assert_accurate(actual, gradients(block, *inputs), gradients(block, *widen(inputs)))
    assert backend.report.fused["norm"] == 1


@torch.enable_grad()
def test_gradients_through_inductor(device):
    inputs = operands(device, torch.float32, SHAPES["sample"])
    actual = gradients(torch.compile(as_in_flux, backend="fusedops", fullgraph=True), *inputs)
    assert_accurate(actual, gradients(as_in_flux, *inputs), gradients(as_in_flux, *widen(inputs)))


def gate_written_afterwards(x, residual, gate, *_):
    total = residual + x * gate
    gate.zero_()
    return F.layer_norm(total, [SIDE])


OUTSIDE = {
    "a gate with no channels": lambda x, r, gate, *_: F.layer_norm(r + x * gate[..., :1], [SIDE]),
    "a product that is read again": lambda x, r, gate, *_: (h := x * gate, F.layer_norm(r + h, [SIDE])),
    "a product of two small tensors": lambda x, r, gate, *_: F.layer_norm(r + x[:1] * gate, [SIDE]),
    "a gate that is computed for each token": lambda x, r, *_: F.layer_norm(r + x * r.sigmoid(), [SIDE]),
    "a scale that is computed for each token": lambda x, r, *_: F.layer_norm(x, [SIDE]) * F.silu(r),
    "a scale that is larger": lambda x, r, gate, *_: F.layer_norm(x[:1], [SIDE]) * gate,
    "a sum that is wider than its terms": lambda x, r, gate, *_: F.layer_norm(r.half() + x.half() * gate, [SIDE]),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_what_stays_outside(device, name):
    graph = check(OUTSIDE[name], *operands(device, torch.float32, SHAPES["sample"]), norm=1)
    [call] = map(NormCall.of, graph.norms())
    assert call.gate is call.scale is call.shift is None


def test_a_gate_that_is_written_on_the_way(device):
    check(gate_written_afterwards, *operands(device, torch.float32, SHAPES["sample"]), skipped="changed in place")


@pytest.mark.parametrize("width", [7, 100, 3072, 40000])
@pytest.mark.parametrize("table_type", [None, torch.float32])
@torch.enable_grad()
def test_the_kernels_at_any_width(device, dtype, width, table_type):
    def block(x, residual, table):
        gate, scale, shift = table.chunk(3, -1)
        total = (residual + gate * x).to(x.dtype)
        return (F.rms_norm(total, [width], eps=0.1) * (1 + scale) + shift).to(x.dtype), total

    inputs = (
        *random(2, 3, 37, width, device=device, dtype=dtype),
        random(3, 1, 3 * width, device=device, dtype=table_type or dtype),
    )
    actual = gradients(torch.compile(block, backend=Rewritten(), fullgraph=True), *inputs)
    assert_accurate(actual, gradients(block, *inputs), gradients(block, *widen(inputs)))
