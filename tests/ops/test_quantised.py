"""The products with operands in 8 bits, against the same products of the widened operands."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedops import _native
from fusedops.ops.library import TYPE_NUMBERS
from tests import reference
from tests.accuracy import assert_accurate, widen
from tests.tensors import LAYOUTS, random

ops, FP8 = torch.ops.fusedops, torch.float8_e4m3fn
stored = pytest.mark.parametrize("stored", [torch.int8, FP8], ids=["int8", "fp8"])


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


def quantised(*shape, device, stored=FP8, size=1.0, by_row=True):
    """The numbers, and their scales."""
    values = torch.randn(shape, device=device) * 35
    scale = (0.5 + torch.rand((*shape[:-1], 1) if by_row else 1, device=device)) * size / 35
    return values.clamp(-128, 127).to(stored), scale


def weights(outputs, inputs, device, stored=FP8, by_row=True):
    return quantised(outputs, inputs, device=device, stored=stored, size=max(inputs, 1) ** -0.5, by_row=by_row)


def compare(actual, plain, dtype, *inputs):
    """A pair among the inputs stands for its product."""
    exact = [x[0].double() * x[1].double() if isinstance(x, tuple) else widen(x) for x in inputs]
    assert_accurate(actual, plain(*(None if x is None else x.to(dtype) for x in exact)), plain(*exact))


def gated(x, weight, bias, up, residual):
    return F.silu(F.linear(x, weight, bias)) * F.linear(x, up) + residual


@stored
@pytest.mark.parametrize("rows", [1, 7, 16, 33, 64, 65])
@pytest.mark.parametrize(("depth", "columns"), [(16, 1), (144, 17), (2320, 200), (37, 24)])
def test_weights_in_8_bits(make, device, dtype, stored, rows, depth, columns):
    x, bias, residual = make(rows, depth), make(columns), make(rows, columns)
    w, up = (weights(columns, depth, device, stored) for _ in range(2))
    compare(ops._linear(x, w[0], bias, "none", scale0=w[1]), F.linear, dtype, x, w, bias)
    y = ops._linear(x, w[0], bias, "silu", up[0], None, residual, scale0=w[1], scale1=up[1])
    compare(y, gated, dtype, x, w, bias, up, residual)


@stored
@pytest.mark.parametrize("rows", [1, 16, 64, 65])
def test_every_byte_is_read_as_torch_reads_it(device, dtype, stored, rows):
    numbers = torch.arange(256, device=device).to(torch.uint8).view(stored)
    weight = torch.zeros(256, 32, dtype=torch.uint8, device=device)
    weight[torch.arange(256), torch.arange(256) % 32] = numbers.view(torch.uint8)
    x, scale = torch.ones(rows, 32, device=device, dtype=dtype), torch.ones(1, device=device)
    y = ops._linear(x, weight.view(stored), None, "none", scale0=scale)
    torch.testing.assert_close(y, numbers.to(dtype).expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@stored
@pytest.mark.parametrize("rows", [1, 4, 20, 300])
def test_siblings_after_a_norm_with_each_kind_of_scale(make, device, dtype, stored, rows):
    def plain(x, gain, w0, bias, w1, w2):
        x = reference.rms_norm(x, gain, eps=0.1)
        return F.linear(x, w0, bias), F.linear(x, w1), F.linear(x, w2)

    x, gain, bias = make(rows, 1040), make(1040), make(136)
    w0, w1, w2 = (weights(n, 1040, device, stored, by_row=n != 40) for n in (136, 40, 264))
    w2 = w2[0], w2[1].to(dtype)
    scales = {"scale0": w0[1], "scale1": w1[1], "scale2": w2[1]}
    y = ops._sibling_linear(x, w0[0], bias, w1[0], None, w2[0], None, gain, 0.1, **scales)
    compare(y, plain, dtype, x, gain, w0, bias, w1, w2)
    y = ops._sibling_linear(
        x, w0[0], bias, (w1[0].float() * w1[1]).to(dtype), None, w2[0], None, gain, 0.1, **scales | {"scale1": None}
    )
    compare(y, plain, dtype, x, gain, w0, bias, w1, w2)


SIZES = [(3, 48, 24), (65, 144, 136), (129, 272, 72), (70, 40, 21)]
GPU_SIZES = [(70, 3088, 136), (600, 144, 3000), (1000, 80, 3000), (4100, 528, 2056), (4225, 2064, 4104)]


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES + GPU_SIZES)
def test_fp8_on_both_sides(make, device, dtype, rows, depth, columns, by_row):
    if (rows, depth, columns) in GPU_SIZES and (device == "cpu" or dtype == torch.float32):
        pytest.skip("sized for Hopper's tiles")
    x, bias, residual = quantised(rows, depth, device=device, by_row=by_row), make(columns), make(rows, columns)
    w, up = (weights(columns, depth, device, by_row=by_row) for _ in range(2))
    for fast_sums in (False, True)[: 1 + (dtype == torch.bfloat16)]:  # the short sums are coarser than fp16
        given = {"scale0": w[1], "x_scale": x[1], "dtype": TYPE_NUMBERS.index(dtype), "fast_sums": fast_sums}
        compare(ops._linear(x[0], w[0], bias, "none", **given), F.linear, dtype, x, w, bias)
        y = ops._linear(x[0], w[0], bias, "silu", up[0], None, residual, scale1=up[1], **given)
        compare(y, gated, dtype, x, w, bias, up, residual)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("rounds_x", [False, True])
def test_rotary_on_one_wide_product(make, device, dtype, tokens, dim, rounds_x):
    def plain(x, weight, bias, cos, sin):
        y = F.linear(x, weight, bias).unflatten(-1, (4, dim))
        turned = reference.rotary(y[:, :, :2], y[:, :, 2:3], cos[:, :, None], sin[:, :, None])
        return torch.cat([*turned, y[:, :, 3:]], 2).flatten(2)

    x = quantised(2, tokens, 144, device=device) if rounds_x else make(2, tokens, 144)
    w, bias, cos, sin = weights(4 * dim, 144, device), make(4 * dim), *make(2, 1, tokens, dim // 2)
    given = {"x": x[0], "x_scale": x[1], "dtype": TYPE_NUMBERS.index(dtype)} if rounds_x else {"x": x}
    absent = dict.fromkeys(["weight1", "bias1", "weight2", "bias2"])
    y = ops._linear_rotary(
        **given, weight0=w[0], bias0=bias, **absent, cos=cos, sin=sin, q_heads=2, k_heads=1, scale0=w[1]
    )
    compare(y[0], plain, dtype, x, w, bias, cos, sin)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [2, 70])
def test_strides(device, layout, rows):
    def laid_out(numbers, scale):
        return LAYOUTS[layout](numbers.view(torch.uint8)).view(FP8), LAYOUTS[layout](scale)

    x, w = quantised(2, rows, 48, device=device), weights(24, 48, device)
    for x, w in (laid_out(*x), w), (x, laid_out(*w)):  # noqa: B020
        y = ops._linear(x[0], w[0], None, "none", scale0=w[1], x_scale=x[1], dtype=1)
        compare(y, F.linear, torch.float16, x, w)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 16, 8), (4, 16, 0), (4, 0, 8)])
def test_empty_axes(make, device, dtype, rows, depth, columns):
    x, w, bias = make(rows, depth), weights(columns, depth, device), make(columns)
    compare(ops._linear(x, w[0], bias, "none", scale0=w[1]), F.linear, dtype, x, w, bias)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"scale0": None}, "weight is int8, but must be float32"),
        ({"weight": torch.ones(8, 16)}, "scale0 needs a matrix of int8 or float8_e4m3fn"),
        ({"scale0": torch.ones(8)}, r"scale0 has shape \[8\], but must broadcast to \[8, 1\]"),
        ({"scale0": torch.ones(1).half()}, "scale0 is float16, but must be float32"),
        ({"scale1": torch.ones(1)}, "scale1 has no weight"),
        ({"x_scale": torch.ones(1)}, "x_scale needs a matrix of int8"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    arguments = {"x": torch.ones(2, 16), "weight": torch.ones(8, 16, dtype=torch.int8), "scale0": torch.ones(8, 1)}
    with pytest.raises(ValueError, match=words):
        ops._linear(**arguments | changes, bias=None, activation="none")


@pytest.mark.parametrize("width", [16, 2048, 40000])
@pytest.mark.parametrize(("centered", "rounds_scale", "lifts_zero"), [(False, True, False), (True, False, True)])
def test_a_norm_that_rounds_its_rows(make, device, dtype, width, centered, rounds_scale, lifts_zero):
    """It is `_add_norm` and then torch's own steps, to the bit."""
    if device == "cuda" and _native.Card.of_device(0).arch != 90:
        pytest.skip("only Hopper has it")
    x, residual = make(2, 5, width), make(2, 5, width)
    x[0, 0] = residual[0, 0] = 0
    x[0, 1, 3] = math.nan
    norm = x, residual, make(width), None, 1e-5, centered, TYPE_NUMBERS.index(dtype), 0.0
    (numbers, scale, total), (y, expected_total) = (
        ops._norm_float8(*norm, rounds_scale, lifts_zero),
        ops._add_norm(*norm),
    )
    numbers, scale, y = numbers.cpu(), scale.cpu(), y.cpu()

    largest = (y if rounds_scale else y.float()).abs().amax(-1, keepdim=True)
    expected_scale = ((largest.where(largest > 0, 1) if lifts_zero else largest) / 448).float()
    expected = (y.float() / expected_scale).clamp(-448, 448).to(FP8)
    exactly = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    exactly((numbers.float() * scale, total), (expected.float() * expected_scale, expected_total))
