import math
from functools import partial

import pytest
import torch

import fusedops
from tests import reference
from tests.accuracy import assert_accurate, check_op, widen
from tests.tensors import LAYOUTS, random


@pytest.fixture(params=["layer_norm", "rms_norm"])
def norm(request):
    return request.param


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


@pytest.mark.parametrize("width", [1, 7, 64, 100, 128, 384, 768, 1000, 2048, 4099, 16384, 40000])
def test_widths(norm, make, width):
    x, residual, weight, bias = make(3, 7, width), make(3, 7, width), make(width), make(width)
    check_op(norm, x, weight)
    check_op(f"add_{norm}", x, residual, weight, bias, eps=1e-3)


def test_without_a_gain(norm, make):
    check_op(norm, make(256), None)
    check_op(norm, make(5, 256), None, make(256))


def test_an_fp32_gain_keeps_the_input_type(norm, make, dtype):
    weight, bias = make(768, dtype=torch.float32), make(768, dtype=torch.float32)
    assert check_op(norm, make(9, 768), weight, bias).dtype == dtype


@pytest.mark.parametrize("residual_type", [torch.float32, torch.bfloat16])
def test_the_total_is_pytorchs_sum(norm, make, residual_type):
    x, residual = make(9, 768), make(9, 768, dtype=residual_type)
    _, total = check_op(f"add_{norm}", x, residual, make(768))
    assert torch.equal(total, x + residual)


def test_one_tensor_as_input_and_residual(norm, make):
    x = make(9, 256)
    check_op(f"add_{norm}", x, x, make(256))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(norm, make, layout):
    check_op(f"add_{norm}", *map(LAYOUTS[layout], (make(4, 5, 256), make(4, 5, 256), make(256), make(256))))


def test_unit_noise_around_10000(device):
    x = 10000 + random(16, 1000, device=device, dtype=torch.float32)
    assert (fusedops.layer_norm(x, None) - reference.layer_norm(x.double(), None)).abs().max() < 1e-5


@pytest.mark.parametrize("width", [100, 768])
def test_a_constant_row_gives_the_bias(make, width):
    x, bias = make(64, 1, scale=100).expand(64, width).contiguous(), make(width)
    assert torch.equal(fusedops.layer_norm(x, make(width), bias, eps=1e-12), bias.expand_as(x))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_stay_in_their_row(norm, make, value):
    x = make(9, 64)
    x[4, 11] = value
    check_op(norm, x, make(64))


@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (70000, 64)])
def test_row_counts(norm, make, shape):
    check_op(f"add_{norm}", make(*shape), make(*shape), make(shape[1]))


def test_every_16_bit_value_survives_the_conversions(device, dtype):
    narrow = dtype if dtype != torch.float32 else torch.float16
    x = torch.arange(-(2**15), 2**15, device=device).short().view(narrow).view(-1, 64)
    residual = x.roll(12345).flip(0).to(dtype)
    _, total = fusedops.add_rms_norm(x, residual, None)
    torch.testing.assert_close(total, x + residual, rtol=0, atol=0, equal_nan=True)


def test_autocast_gives_the_type_of_pytorchs_norm(norm, make, device):
    x, residual, weight = make(9, 64), make(9, 64), make(64)
    with torch.autocast(device, torch.float16):
        expected = getattr(torch.nn.functional, norm)(x + residual, [64], weight, eps=1e-5)
        y, total = getattr(fusedops, f"add_{norm}")(x, residual, weight, eps=1e-5)
        assert getattr(fusedops, norm)(x, weight).dtype == expected.dtype
    assert torch.equal(total, x + residual)
    assert_accurate(y, expected, getattr(reference, norm)(*widen((total, weight)), eps=1e-5))
