import math
from functools import partial

import pytest
import torch

import fusedops
from tests.accuracy import check_op
from tests.tensors import LAYOUTS, random

check = partial(check_op, "rotary")


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


@pytest.fixture(params=[False, True], ids=["neox", "gptj"])
def interleaved(request):
    return request.param


def tables(make, shape, pairs):
    angles = make(*shape, pairs, dtype=torch.float32, scale=10)
    return [table.to(make(1).dtype) for table in (angles.cos(), angles.sin())]


@pytest.mark.parametrize(
    ("dim", "pairs"), [(64, 32), (128, 64), (80, 16), (96, 12), (10, 3), (2, 1), (8, 0), (2600, 1200)]
)
def test_widths(make, interleaved, dim, pairs):
    check(make(2, 6, 9, dim), make(2, 2, 9, dim), *tables(make, (2, 1, 9), pairs), interleaved=interleaved)


@pytest.mark.parametrize(
    ("q", "k", "table"),
    [
        ((2, 9, 6), (2, 9, 2), (1, 9, 1)),
        ((70000, 2), (70000, 1), (70000, 1)),
        ((3, 3, 3), (3, 3, 3), (1, 3, 1)),
        ((3, 3, 3), (3, 3, 3), (3, 3, 3)),
        ((5,), (5,), (5,)),
        ((), (), ()),
        ((0, 4), (0, 2), (0, 1)),
        ((5, 0), (5, 2), (5, 1)),
    ],
)
def test_leading_axes(make, q, k, table):
    check(make(*q, 32), make(*k, 32), *tables(make, table, 16))


def test_fp32_tables_keep_the_input_type(make, interleaved, device, dtype):
    cos, sin = fusedops.rotary_tables(torch.randint(5000, (2, 1, 9), device=device), 64)
    assert check(make(2, 4, 9, 64), make(2, 4, 9, 64), cos, sin, interleaved=interleaved)[0].dtype == dtype


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(make, interleaved, layout):
    inputs = make(2, 6, 9, 64), make(2, 2, 9, 64), *tables(make, (2, 1, 9), 16)
    check(*map(LAYOUTS[layout], inputs), interleaved=interleaved)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_infinity_stay_in_their_pair(make, interleaved, value):
    q = make(4, 2, 64)
    q[1, 1, 5] = q[2, 0, 60] = value
    check(q, make(4, 2, 64), *tables(make, (4, 1), 16), interleaved=interleaved)


def rotate_projection(qkv, cos, sin, interleaved):
    fusedops.rotary_(qkv[:, :, :4].transpose(1, 2), qkv[:, :, 4:6].transpose(1, 2), cos, sin, interleaved=interleaved)
    return qkv * 2


@pytest.mark.parametrize("layout", ["dense", "sliced", "off alignment", "every other"])
def test_in_place_on_slices_of_one_projection(make, interleaved, layout):
    qkv, (cos, sin) = LAYOUTS[layout](make(2, 9, 8, 64)), tables(make, (1, 1, 9), 16)
    q, k, v = qkv.clone().transpose(1, 2).split([4, 2, 2], 1)
    expected = torch.cat([*check(q, k, cos, sin, interleaved=interleaved), v], 1).transpose(1, 2)
    rotate_projection(qkv, cos, sin, interleaved)
    torch.testing.assert_close(qkv, expected)


@pytest.mark.slow_unless("True")
@pytest.mark.parametrize("backend", ["inductor", "fusedops"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_place_under_compile(device, backend, dynamic):
    torch._dynamo.reset()
    make = partial(random, device=device, dtype=torch.float32)
    qkv, (cos, sin) = make(2, 9, 8, 64), tables(make, (1, 1, 9), 32)
    twin = qkv.clone()
    compiled = torch.compile(rotate_projection, backend=backend, dynamic=dynamic, fullgraph=True)
    assert torch.equal(compiled(qkv, cos, sin, False), rotate_projection(twin, cos, sin, False))
    assert torch.equal(qkv, twin)


def test_in_place_refuses_shared_memory(make):
    x, (cos, sin) = make(9, 4, 64), tables(make, (9, 1), 32)
    before = x.clone()
    for q, k in [(x, x), (x[:, :3], x[:, 2:]), (x[:, 1:], x[:, :2]), (x[:, :1].expand(9, 2, 64), x[:, 2:])]:
        with pytest.raises(ValueError, match="share memory"):
            fusedops.rotary_(q, k, cos, sin)
    with pytest.raises(ValueError, match="cos and q or k share memory"):
        fusedops.rotary_(x, before[:, :0], x[:, :1, :32], sin)
    assert torch.equal(x, before)


def test_in_place_keeps_autograd_honest(make):
    q, k, (cos, sin) = make(9, 4, 64), make(9, 4, 64), tables(make, (9, 1), 32)
    weight = make(64).requires_grad_()
    loss = (q * weight).sum()
    fusedops.rotary_(q, k, cos, sin)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="requires a gradient"):
        fusedops.rotary_(q * weight, k, cos, sin)


def test_tables(device):
    cos, sin = fusedops.rotary_tables(torch.tensor([[0], [1_000_003]], device=device), 4, base=500.0)
    angles = torch.tensor([[[0, 0]], [[1_000_003, 1_000_003 / math.sqrt(500)]]], dtype=torch.float64, device=device)
    torch.testing.assert_close((cos, sin), (angles.cos().float(), angles.sin().float()))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "copy", [torch.clone, lambda x: x * 1, lambda x: torch.cat([x])], ids=["clone", "times", "cat"]
)
def test_a_compiled_write_to_the_copy_of_a_slice(device, copy, dynamic):
    def rotate(x, cos, sin):
        return fusedops.rotary_(copy(x[1]), copy(x[2]), cos, sin)

    x, tables = torch.randn(3, 4, 2, 16, device=device), torch.randn(2, 4, 1, 8, device=device)
    before = x.clone()
    actual = torch.compile(rotate, fullgraph=True, dynamic=dynamic)(x, *tables)
    torch.testing.assert_close((actual, x), (rotate(before, *tables), before), rtol=0, atol=0)
