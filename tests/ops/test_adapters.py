"""Products that share an accumulator: low-rank adapters, and the sums and the activation of a backward pass."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedops import _native
from fusedops.ops.linear.calls import Adapter, LinearCall, LinearRotaryCall, SiblingLinearCall
from tests import reference
from tests.accuracy import assert_accurate, gradients, widen
from tests.ops.test_joined import compare, normalised, turned_heads
from tests.tensors import LAYOUTS, kernels_of, random

ops = torch.ops.fusedops
ROWS = [1, 4, 16, 17, 300, pytest.param(4500, marks=pytest.mark.slow)]


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


def adapter(make, depth, columns, rank, scale=0.7, **options):
    a, b = make(rank, depth, scale=depth**-0.5, **options), make(columns, rank, scale=max(rank, 1) ** -0.5, **options)
    return Adapter(a=a, b=b, scale=scale)


def adapted(x, weight, bias, own):
    """As peft computes it."""
    y = F.linear(x, weight, bias)
    if own is None:
        return y
    low = F.linear((x if own.x is None else own.x).to(own.a.dtype), own.a)
    return (y + F.linear(low, own.b) * own.scale).to(y.dtype)


def naming(adapters):
    return {name: x for index, each in enumerate(adapters) if each for name, x in each.named(index).items()}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(("depth", "columns", "rank"), [(200, 136, 16), (1032, 520, 5), (72, 17, 130), (64, 64, 0)])
@pytest.mark.parametrize("in_fp32", [False, True])
def test_one_layer_and_a_gate(make, dtype, rows, depth, columns, rank, in_fp32):
    def plain(x, weight, bias, up, residual, gain, first, second):
        x = normalised(x, gain)
        y = F.silu(adapted(x, weight, bias, first))
        return (y if up is None else y * adapted(x, up, None, second)) + residual

    x, bias, residual = make(rows, depth), make(columns), make(rows, columns)
    weight, up = (make(columns, depth, scale=depth**-0.5) for _ in range(2))
    first, second = (adapter(make, depth, columns, r, dtype=torch.float32 if in_fp32 else dtype) for r in (rank, 8))
    for other, gain, adapters in [
        (None, None, [first, None]),
        (up, make(depth), [first, second]),
        (up, None, [None, first]),
    ]:
        actual = ops._linear(x, weight, bias, "silu", other, None, residual, gain, 0.1, 1.0, **naming(adapters))
        compare(actual, plain, x, weight, bias, other, residual, gain, *adapters)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("ranks", [(16, 16, 16), (8, None, 72), (None, 3, None)])
def test_siblings_with_rotary_and_a_cache(make, device, rows, ranks):
    def plain(x, weights, adapters, cos, sin):
        q, k, v = (adapted(x, weight, None, own) for weight, own in zip(weights, adapters, strict=True))
        return (q, k, v), (turned_heads(q, cos, sin, None), turned_heads(k, cos, sin, None), v)

    x, weights = make(1, rows, 136), [make(columns, 136, scale=0.1) for columns in (320, 128, 128)]
    adapters = [rank and adapter(make, 136, len(each), rank) for each, rank in zip(weights, ranks, strict=True)]
    layers, tables = [each for weight in weights for each in (weight, None)], [make(1, rows, 32) for _ in range(2)]
    named = naming(adapters)
    apart = ops._sibling_linear(x, *layers, **named)
    compare((apart, ops._linear_rotary(x, *layers, *tables, 5, 2, **named)), plain, x, weights, adapters, *tables)
    caches = make(2, 1, 2, rows, 64)
    q = ops._linear_cache_rotary(x, *layers, *caches, torch.arange(rows, device=device), *tables, **named)
    written = (cache.transpose(1, 2).flatten(2) for cache in caches)
    compare((apart, (q, *written)), plain, x, weights, adapters, *tables)


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_wide_weight_in_any_layout(make, rows, layout):
    def plain(x, weight, own, cos, sin):
        q, k, v = adapted(x, weight, None, own).split([128, 64, 72], -1)
        return torch.cat([turned_heads(q, cos, sin, None), turned_heads(k, cos, sin, None), v], -1)

    x, weight, own = make(1, rows, 136), LAYOUTS[layout](make(264, 136, scale=0.1)), adapter(make, 136, 264, 16)
    tables = make(1, rows, 32), make(1, rows, 32)
    for each in own, own._replace(a=LAYOUTS[layout](own.a), b=LAYOUTS[layout](own.b)):
        actual = ops._linear_rotary(x, weight, *[None] * 5, *tables, 2, 1, **each.named(0))[0]
        compare(actual, plain, x, weight, each, *tables)


@pytest.mark.parametrize("rows", [1, 70])
def test_on_weights_in_8_bits(make, device, dtype, rows):
    x, own, scale = make(rows, 144), adapter(make, 144, 72, 16), make(72, 1, scale=0.001)
    numbers = torch.randint(-128, 128, (72, 144), dtype=torch.int8, device=device)
    actual = ops._linear(x, numbers, None, "none", scale0=scale, **own.named(0))
    compare(actual, lambda x, scale, own: adapted(x, numbers * scale, None, own), x, scale, own)


@pytest.mark.parametrize("rows", [2, 300])
def test_one_siblings_nan_stays_its_own(make, rows):
    x, weight, own = make(rows, 64), make(64, 64), adapter(make, 64, 64, 8)
    own.a[0, 0] = torch.nan
    first, second, _ = ops._sibling_linear(x, weight, None, weight, None, **own.named(0))
    assert first.isnan().all() and second.isfinite().all()


@pytest.mark.parametrize("rows", [0, 5, 300, pytest.param(4500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["plain", "gated", "siblings", "rotated"])
@pytest.mark.parametrize(("rank", "has_own_x", "in_fp32"), [(16, False, False), (5, False, True), (72, True, False)])
def test_gradients(make, dtype, rows, form, rank, has_own_x, in_fp32):
    tables = make(1, rows, 32), make(1, rows, 32)

    def plain(x, weights, bias, adapters):
        y = [adapted(x, *each) for each in zip(weights, [bias, None, None], adapters, strict=False)]
        if form == "rotated":
            return [*(turned_heads(each, *(table.to(x) for table in tables), None) for each in y[:2]), y[2]]
        return F.silu(y[0]) * y[1] if form == "gated" else y

    def fused(x, weights, bias, adapters):
        named = {"x": x, **naming(adapters)}
        if form == "plain":
            return LinearCall(weight=weights[0], bias=bias, **named).with_gradient()
        if form == "gated":
            return LinearCall(
                weight=weights[0], bias=bias, activation="silu", up_weight=weights[1], **named
            ).with_gradient()
        named |= SiblingLinearCall.naming(list(zip(weights, [bias, None, None], strict=True)))
        if form == "siblings":
            return SiblingLinearCall(**named).with_gradient()
        return LinearRotaryCall(cos=tables[0], sin=tables[1], q_heads=2, k_heads=2, **named).with_gradient()

    count = {"plain": 1, "gated": 2}.get(form, 3)
    adapters = [adapter(make, 136, 128, rank, dtype=torch.float32 if in_fp32 else dtype) for _ in range(count)]
    adapters[0] = adapters[0]._replace(x=make(1, rows, 136) if has_own_x else None)
    inputs = make(1, rows, 136), [make(128, 136, scale=0.1) for _ in range(count)], make(128), adapters
    actual = gradients(fused, *inputs)
    if rows == 0:
        assert not any(gradient.any() for gradient in actual[1])
    else:
        assert_accurate(actual, gradients(plain, *inputs), gradients(plain, *widen(inputs)))


@pytest.mark.parametrize("rows", [0, 3, 300, pytest.param(4500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("depths", [(136, 16), (1032, 72, 264, 48), (40, 5, 0), (4200, 4200)])
def test_a_sum_of_products(make, rows, depths):
    def plain(*operands):
        return sum(dy @ weight for dy, weight in zip(operands[::2], operands[1::2], strict=True))

    operands = [each for depth in depths for each in (make(rows, depth), make(depth, 520, scale=0.05))]
    compare(ops._linear_backward(*operands), plain, *operands)


@pytest.mark.parametrize(("rows", "columns"), [(0, 8), (3, 17), (150, 136), (700, 1032), (4400, 2056)])
@pytest.mark.parametrize(
    ("activation", "gated"), [("silu", True), ("gelu", False), ("gelu_tanh", True), ("relu", False)]
)
def test_a_product_through_an_activations_backward(make, device, rows, columns, activation, gated):
    def plain(before, up, dy, weight, dy1=None, weight1=None):
        before, up = before.detach().requires_grad_(), up.detach().requires_grad_()
        y = reference.ACTIVATIONS[activation](before) * (up if gated else 1)
        outer = dy @ weight + (0 if dy1 is None else dy1 @ weight1)
        return torch.autograd.grad(y, [before, up][: 1 + gated], outer.view_as(y))

    rows, depth = (rows, 1032) if device == "cuda" else (rows % 100, 40)
    before, up = make(2, 1, rows, columns)
    first, second = (make(rows, depth), make(depth, columns, scale=0.05)), (make(rows, 16), make(16, columns))
    for dy, *rest in first, (*first, *second):
        for sums in (False, True):
            actual = ops._linear_activation_backward(dy, before, up if gated else None, activation, sums, False, *rest)
            compare(actual[: 1 + gated], plain, before, up, dy, *rest)
        assert actual[2].shape == (columns,)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "launches"), [(1, 2), (16, 2), (3000, 1)])
def test_hopper_makes_a_layer_and_its_adapters_in_one_launch(rows, launches):
    if _native.Card.of_device(0).arch != 90:
        pytest.skip("needs Hopper")
    make = partial(random, device="cuda", dtype=torch.bfloat16)
    x, weight, own = make(rows, 512), make(1024, 512), adapter(make, 512, 1024, 16)
    own = own if rows <= 16 else Adapter(x=make(rows, 16), b=own.b)
    names = kernels_of(ops._linear, x, weight, None, "silu", weight, **naming([own, own]))
    assert len(names) == launches and all(name.startswith("fusedops_linear") for name in names)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adapter_b0": None}, "adapter 0 needs its b"),
        ({"adapter_a0": None}, "adapter 0 needs its b, and its a"),
        ({"adapter_a0": torch.ones(3, 8)}, r"adapter_a0 has shape \[3, 8\], but must have \[2, 8\]"),
        ({"adapter_b0": torch.ones(5, 2)}, r"adapter_b0 has shape \[5, 2\], but must have \[4, 2\]"),
        ({"adapter_x0": torch.ones(1, 8)}, "adapter_x0 has shape"),
        ({"adapter_b0": torch.ones(4, 2).long()}, "adapter_b0 is int64"),
        ({"adapter_b1": torch.ones(4, 2)}, "adapter 1 has no weight"),
    ],
)
def test_a_wrong_adapter_is_named(changes, message):
    named = Adapter(a=torch.ones(2, 8), b=torch.ones(4, 2)).named(0) | changes
    with pytest.raises(ValueError, match=message):
        ops._linear(torch.ones(3, 8), torch.ones(4, 8), None, "none", **named)
