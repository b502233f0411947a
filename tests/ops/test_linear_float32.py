"""fp32 products at sizes that Hopper's tensor cores take. They must be as good as fp32's own, over its range."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops import _native
from tests.accuracy import assert_accurate, check_gradients, check_op
from tests.tensors import LAYOUTS, kernels_of

on_a_gpu = pytest.mark.gpu


def operands(rows=1500, depth=260, columns=1100):
    return torch.randn(rows, depth, device="cuda"), torch.randn(columns, depth, device="cuda") / depth**0.5


def ran_on_our_kernel(function, *inputs):
    return "fusedops_linear_float32_hopper" in kernels_of(function, *inputs)


def test_torchs_setting_is_seen():
    matmul = torch.backends.cuda.matmul
    for allowed in (True, False):
        matmul.allow_tf32 = allowed
        assert _native.allows_tf32() == allowed
    for precision, allowed in {"tf32": True, "ieee": False, "none": False}.items():
        matmul.fp32_precision = precision
        assert _native.allows_tf32() == allowed


@on_a_gpu
def test_it_runs_on_hopper_unless_tf32_is_allowed():
    assert ran_on_our_kernel(fusedops.linear, *operands()) == (_native.Card.of_device(0).arch == 90)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert not ran_on_our_kernel(fusedops.linear, *operands())


@on_a_gpu
@pytest.mark.parametrize("layout", ["dense", "last axes swapped", "sliced"])
@pytest.mark.parametrize("sizes", [(1500, 128, 1100), (513, 772, 1156), (1025, 8196, 1101), (9000, 132, 388)])
def test_every_epilogue_and_its_gradients(sizes, layout):
    (x, weight), up = operands(*sizes), operands(*sizes)[1]
    x, weight, up = LAYOUTS["sliced"](x), LAYOUTS[layout](weight), LAYOUTS[layout](up)
    bias, residual = torch.randn(sizes[2], device="cuda"), torch.randn(sizes[0], sizes[2], device="cuda")
    check_op("linear", x, weight)
    check_gradients("linear", x, weight, bias, activation="gelu", residual=residual)
    check_gradients("gated_linear", x, weight, up)


@on_a_gpu
@pytest.mark.parametrize(("x_size", "weight_size"), [(1e-37, 1e30), (1e30, 1e-36), (1e-19, 1e-18), (5e37, 1e-3)])
def test_tiny_and_huge_values(x_size, weight_size):
    x, weight = operands()
    check_op("linear", x * x_size, weight * weight_size)


@on_a_gpu
def test_sums_of_one_sign_do_not_drift():
    x, weight = operands(depth=8192)
    check_op("linear", x.abs(), weight.abs())


@on_a_gpu
def test_infinities_nan_and_the_largest_number():
    x, weight = operands()
    quiet = torch.tensor([0x7FFFFFFF, 0x7F800001], dtype=torch.int32, device="cuda").view(torch.float32)
    x[0, 3], x[1, 4], x[1, 5], x[2, 6], x[3, 6] = math.inf, math.inf, -math.inf, *quiet
    weight[0, 9], weight[1, 3], weight[2, 3], weight[3, 7] = -math.inf, 0, 0.5, math.nan
    x[4], x[4, 20] = x[4] * 3e37, torch.finfo(torch.float32).max
    actual, expected, exact = fusedops.linear(x, weight), F.linear(x, weight), F.linear(x.double(), weight.double())
    for rows in slice(4), slice(4, 5), slice(5, None):
        assert_accurate(actual[rows], expected[rows], exact[rows])
