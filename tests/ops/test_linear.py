import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusedops
from tests.accuracy import assert_accurate, check_op, widen
from tests.reference import ACTIVATIONS
from tests.tensors import LAYOUTS, random


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


def weights(make, outputs, inputs):
    return make(outputs, inputs, scale=max(inputs, 1) ** -0.5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(make, activation):
    x, weight, up, bias = make(3, 50, 200), weights(make, 264, 200), weights(make, 264, 200), make(264)
    check_op("linear", x, weight, activation=activation)
    check_op("linear", x, weight, bias, activation=activation, residual=make(3, 50, 264))
    check_op("gated_linear", x, weight, up, activation=activation)


SIZES = [
    (1, 8, 8),
    (12, 1100, 53),
    (33, 384, 1536),
    (330, 1120, 608),  # for AMX, several chunks of rows and ranges of columns
    (63, 56, 72),
    (65, 64, 128),
    (129, 136, 136),
    (257, 72, 264),
    (131, 1100, 301),
    (5, 33, 7),
    (9, 64, 30522),
    (70000, 8, 16),
]
# These reach the larger tiles, with several for each SM.
GPU_SIZES = [(4100, 520, 2056), (4225, 4104, 4104), (16390, 264, 760), (1000, 72, 1160), (2, 4096, 4096)]
GPU_SIZES += [(70, 1544, 136), (600, 136, 3000), (1000, 72, 3000)]  # and these the tiles for one wave, the first split


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES + GPU_SIZES)
def test_sizes(make, device, rows, inputs, outputs, transposed):
    if device == "cpu" and (rows, inputs, outputs) in GPU_SIZES:
        pytest.skip("sized for a GPU")
    layout = LAYOUTS["last axes swapped" if transposed else "dense"]
    x, weight, up = make(rows, inputs), *(layout(weights(make, outputs, inputs)) for _ in range(2))
    check_op("linear", x, weight, make(outputs), activation="gelu", residual=make(rows, outputs))
    check_op("linear", x, weight, make(outputs), activation="gelu")
    check_op("linear", x, weight, make(outputs))
    check_op("gated_linear", x, weight, up)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 8, 8), (4, 8, 0), (4, 0, 8)])
def test_empty_axes(make, rows, inputs, outputs):
    check_op("linear", make(rows, inputs), make(outputs, inputs), make(outputs), activation="relu")


def test_a_single_vector(make):
    check_op("linear", make(64), weights(make, 32, 64), make(32), activation="silu")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [20, 23])  # the CPU's short product, and its long one
def test_strides(make, layout, length):
    plain = [make(3, length, 64), weights(make, 72, 64), make(72), make(3, length, 72), weights(make, 72, 64)]
    for changed in range(len(plain)):
        x, weight, bias, residual, up = (LAYOUTS[layout](t) if i == changed else t for i, t in enumerate(plain))
        check_op("linear", x, weight, bias, activation="gelu", residual=residual)
        check_op("gated_linear", x[0], weight, up)


def activate(values, activation):
    """Passes each value through `linear` unchanged, in a row of its own."""
    x = torch.nn.functional.pad(values[:, None], (0, 7))
    weight = torch.nn.functional.pad(torch.ones_like(x[:8, :1]), (0, 7))
    return fusedops.linear(x, weight, activation=activation)[:, 0]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_right_value_by_value(device, dtype, activation):
    values = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-6e4, -100, 100, 6e4])]).to(device, dtype)
    exact = ACTIVATIONS[activation](values.double())
    exact[exact > torch.finfo(dtype).max] = math.inf  # a square, in fp16
    slack = 2e-7 if dtype == torch.float32 else 5e-6  # 1 + erf cancels in the tail, in PyTorch too
    torch.testing.assert_close(
        activate(values, activation).double(), exact, rtol=2 * torch.finfo(dtype).eps, atol=slack
    )


def test_exact_and_tanh_gelu_stay_apart(device, dtype):
    values = torch.full((8,), -2.7, device=device, dtype=dtype)
    gap = activate(values, "gelu_tanh") - activate(values, "gelu")
    assert ((gap > 4e-4) & (gap < 5.5e-4)).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinity_come_out_as_in_pytorch(device, dtype, activation):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0] * 2, device=device, dtype=dtype)
    expected = ACTIVATIONS[activation](values.double()).to(dtype)
    torch.testing.assert_close(activate(values, activation), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("a", "b"), [((), ()), ((3,), ()), ((), (3,)), ((3,), (3,)), ((2, 3), (2, 3)), ((2, 1), (1, 3)), ((0,), (1,))]
)
@pytest.mark.parametrize("layout", ["dense", "last axes swapped"])
def test_matmul(make, a, b, layout):
    batch = torch.broadcast_shapes(a, b)
    a, b, bias = LAYOUTS[layout](make(*a, 33, 64)), LAYOUTS[layout](make(*b, 64, 40, scale=0.125)), make(40)
    check_op("matmul", a, b)
    check_op("matmul", a, b, bias, activation="gelu")
    check_op("matmul", a, b, alpha=-0.5, activation="relu")
    check_op("matmul", a, b, bias, make(*batch, 33, 40), alpha=0.3, beta=2.0, activation="silu")
    check_op("matmul", a, b, c=make(33, 1), beta=1.0)


def test_matmul_does_not_read_c_when_beta_is_zero(make):
    assert check_op("matmul", make(8, 8), make(8, 8), c=make(8, 8) * math.nan, alpha=2.0).isfinite().all()


def test_autocast_lowers_the_type(device):
    x, weight, bias = (random(*shape, device=device, dtype=torch.float32) for shape in [(9, 64), (32, 64), (32,)])
    with torch.autocast(device, torch.float16):
        y = fusedops.linear(x, weight, bias, activation="gelu")
    assert torch.equal(y, check_op("linear", x.half(), weight.half(), bias.half(), activation="gelu"))


@pytest.mark.gpu
def test_fp32_follows_the_tf32_setting():
    x, weight = torch.randn(2, 512, 512, device="cuda")
    errors = []
    for allowed in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        errors.append(
            (fusedops.linear(x, weight, activation="relu") - (x.double() @ weight.double().T).relu()).abs().max()
        )
    assert errors[1] > 20 * errors[0]


@pytest.mark.parametrize(("rows", "depth"), [(12, 5), (17, 515), (33, 64), (64, 1100)])
def test_few_rows_on_the_cpu_with_every_epilogue(rows, depth):
    """Threads share the columns of all siblings, in tiles that these widths do not fill."""
    ops, x = torch.ops.fusedops, torch.randn(rows, depth)
    w0, w1, w2, up = (torch.randn(columns, depth) / depth**0.5 for columns in (101, 7, 250, 101))
    b0, b2, up_bias, residual = torch.randn(101), torch.randn(250), torch.randn(101), torch.randn(rows, 101)

    def plain(x, w0, w1, w2, up, b0, b2, up_bias, residual):
        before, gated = F.linear(x, w0, b0), F.linear(x, up, up_bias)
        y = F.silu(before) * gated + residual
        return (before, F.linear(x, w1), F.linear(x, w2, b2)), y, (y, before, gated)

    layer = (x, w0, b0, "silu", up, up_bias, residual)
    actual = ops._sibling_linear(x, w0, b0, w1, None, w2, b2), ops._linear(*layer), ops._linear_forward(*layer)
    inputs = (x, w0, w1, w2, up, b0, b2, up_bias, residual)
    assert_accurate(actual, plain(*inputs), plain(*widen(inputs)))


@pytest.mark.parametrize("rows", [32, 33, 95, 1700])
@pytest.mark.parametrize("layout", ["dense", "sliced", "off alignment"])
def test_bf16_in_whole_blocks_as_amx_takes_it(rows, layout):
    make = partial(random, device="cpu", dtype=torch.bfloat16)
    x, weight, up = map(LAYOUTS[layout], (make(rows, 288), make(96, 288, scale=0.06), make(96, 288, scale=0.06)))
    for activation in ACTIVATIONS:
        check_op("linear", x, weight, make(96), activation=activation, residual=make(rows, 96))
    check_op("gated_linear", x, weight, up)
    siblings = torch.ops.fusedops._sibling_linear(x, weight, None, up[:32], None, up, None)
    assert all(map(torch.equal, siblings, (fusedops.linear(x, each) for each in (weight, up[:32], up))))
