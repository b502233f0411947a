"""The private ops that take in their neighbours, each against its parts done one after another."""

from functools import partial

import pytest
import torch

from fusedops.ops.library import TYPE_NUMBERS
from tests import reference
from tests.accuracy import assert_accurate, check_op, widen
from tests.ops.samples import samples
from tests.tensors import LAYOUTS, need_attention, offsets, random

ops = torch.ops.fusedops


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


def compare(actual, plain, *inputs):
    assert_accurate(actual, plain(*inputs), plain(*widen(inputs)))


def normalised(x, gain):
    return (
        x
        if gain is None
        else reference.rms_norm(x, gain.to(torch.promote_types(gain.dtype, torch.float32)) + 1, eps=0.1)
    )


@pytest.mark.parametrize("rows", [1, 3, 8, 9, 16, 17, 64])
@pytest.mark.parametrize(("depth", "columns"), [(8, 1), (72, 17), (1032, 9), (2048, 100), (2312, 48), (264, 4500)])
def test_few_rows(make, rows, depth, columns):
    x, weight, up = make(rows, depth), *(make(columns, depth, scale=depth**-0.5) for _ in range(2))
    check_op("linear", x, weight, make(columns), activation="gelu", residual=make(rows, columns))
    check_op("linear", x, weight)
    check_op("gated_linear", x, weight, up)


@pytest.mark.slow_unless("^(?!.*9000)")
@pytest.mark.parametrize("rows", [1, 4, 16, 17, 300, 9000])
@pytest.mark.parametrize("columns", [(136, 40, 264), (256, 7), (512, 512, 512)])
@pytest.mark.parametrize("has_gain", [False, True])
def test_siblings(make, rows, columns, has_gain):
    def plain(x, gain, *parameters):
        return [reference.linear(normalised(x, gain), *parameters[i : i + 2]) for i in range(0, len(parameters), 2)]

    x, gain = make(rows, 200), make(200) if has_gain else None
    parameters = [
        each for i, n in enumerate(columns) for each in (make(n, 200, scale=0.1), None if i == 1 else make(n))
    ]
    actual = ops._sibling_linear(x, *parameters, gain=gain, eps=0.1, gain_offset=1.0)
    compare(actual[: len(columns)], plain, x, gain, *parameters)


@pytest.mark.parametrize(("rows", "columns"), [(0, 8), (1, 72), (20, 133), (300, 768), (3, 17000)])
@pytest.mark.parametrize("norm", [reference.layer_norm, reference.rms_norm])
def test_a_linear_with_the_add_and_norm_after(make, rows, columns, norm):
    """The widest rows are read again for each pass, by a norm that overwrites them."""

    def plain(x, weight, bias, residual, gain, shift):
        total = reference.linear(x, weight, bias) + residual
        return norm(total, gain, shift, eps=0.1), total

    inputs = make(2, rows, 40), make(columns, 40, scale=0.2), make(columns), make(rows, 2, columns).transpose(0, 1)
    inputs += make(columns), make(columns)
    kept, centered = inputs[3].clone(), norm is reference.layer_norm
    y, total = ops._linear_add_norm(*inputs, 0.1, centered)
    compare((y, total), plain, *inputs)
    assert torch.equal(ops._linear_norm(*inputs, 0.1, centered), y) and torch.equal(inputs[3], kept)


@pytest.mark.parametrize("name", ["bias", "residual", "gain", "shift"])
def test_a_linear_with_a_norm_names_a_wrong_operand(device, name):
    given = samples(device)["_linear_norm"]
    with pytest.raises(ValueError, match=f"_linear_norm: {name} has shape"):
        ops._linear_norm(**given | {name: given[name][..., 1:]})


@pytest.mark.parametrize("rows", [1, 4, 5, 70])
@pytest.mark.parametrize("layout", ["dense", "sliced", "off alignment"])
def test_a_linear_with_the_norm_before_and_the_residual_after(make, rows, layout):
    def plain(x, gain, weight, up, residual):
        return reference.gated_linear(normalised(x, gain), weight, up) + residual

    inputs = make(rows, 1, 576), make(576), make(40, 576, scale=0.05), make(40, 576, scale=0.05), make(rows, 1, 40)
    x, gain, weight, up, residual = map(LAYOUTS[layout], inputs)
    compare(ops._linear(x, weight, None, "silu", up, None, residual, gain, 0.1, 1.0), plain, *inputs)


@pytest.mark.parametrize(("dim", "pairs"), [(128, 64), (64, 16), (22, 7), (1200, 520)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_with_a_norm_of_each_head_and_a_cache(make, device, dtype, dim, pairs, interleaved):
    def plain(q, k, cos, sin, q_gain, k_gain):
        return reference.rotary(normalised(q, q_gain), normalised(k, k_gain), cos, sin, interleaved)

    q, k, v = (make(2, 5, heads, dim).transpose(1, 2) for heads in (3, 2, 2))
    tables, gains = (make(2, 1, 5, pairs), make(2, 1, 5, pairs)), (make(dim), make(dim))
    number = TYPE_NUMBERS.index(dtype)
    turned = ops._rotary(q, k, *tables, interleaved, False, number, number, *gains, 0.1, 1.0)
    compare(turned, plain, q, k, *tables, *gains)

    caches, slots = [make(2, 2, 9, dim) for _ in "kv"], torch.tensor([8, 2, 3, 0, 5], device=device)
    wanted = [cache.index_copy(2, slots, new) for cache, new in zip(caches, (turned[1], v), strict=True)]
    result = ops._cache_rotary(q, k, v, *caches, slots, *tables, interleaved, False, number, *gains, 0.1, 1.0)
    torch.testing.assert_close([result, *caches], [turned[0], *wanted])
    assert torch.equal(caches[1], wanted[1])


def turned_heads(y, cos, sin, gain, interleaved=False):
    heads = normalised(y.unflatten(-1, (-1, 2 * cos.shape[-1])), gain)
    return reference.rotary(heads, heads, cos[:, :, None], sin[:, :, None], interleaved)[0].flatten(-2)


@pytest.mark.slow_unless("fp32")
@pytest.mark.parametrize(("samples", "tokens", "table_samples"), [(1, 3, 1), (3, 70, 3), (5, 1001, 1)])
@pytest.mark.parametrize("dim", [24, 64, 128])
@pytest.mark.parametrize("has_gains", [False, True])
@pytest.mark.parametrize("weights", ["apart", "joined", "joined and transposed"])
def test_projections_with_rotary_after(make, samples, tokens, table_samples, dim, has_gains, weights):
    widths = [3 * dim, dim, 72]

    def plain(x, weight, bias, cos, sin, q_gain, k_gain):
        q, k, v = reference.linear(x, weight, bias).split(widths, -1)
        return turned_heads(q, cos, sin, q_gain), turned_heads(k, cos, sin, k_gain), v

    x, weight, bias = make(samples, tokens, 136), make(sum(widths), 136, scale=0.1), make(sum(widths))
    tables = [make(table_samples, tokens, dim // 2) for _ in range(2)]
    gains = [make(dim) if has_gains else None for _ in "qk"]
    weight = weight.T.contiguous().T if "transposed" in weights else weight
    parameters = [weight, bias, *[None] * 4]
    if weights == "apart":
        parameters = [each for pair in zip(weight.split(widths), bias.split(widths), strict=True) for each in pair]
    actual = ops._linear_rotary(x, *parameters, *tables, 3, 1, *gains, 0.1, 1.0)
    compare(actual if weights == "apart" else actual[0].split(widths, -1), plain, x, weight, bias, *tables, *gains)


@pytest.mark.slow_unless("fp32")
@pytest.mark.parametrize(("samples", "tokens", "table_samples"), [(1, 3, 1), (3, 70, 3), (2, 2501, 1)])
@pytest.mark.parametrize("dim", [24, 64, 128])
@pytest.mark.parametrize("turning", ["none", "halves", "neighbours", "normalised neighbours"])
def test_projections_into_longer_tensors(make, samples, tokens, table_samples, dim, turning):
    widths, interleaved = [5 * dim, 3 * dim, 72], "neighbours" in turning

    def plain(x, weight, bias, cos, sin, q_gain, k_gain):
        q, k, v = reference.linear(x, weight, bias).split(widths, -1)
        if cos is None:
            return q, k, v
        return turned_heads(q, cos, sin, q_gain, interleaved), turned_heads(k, cos, sin, k_gain, interleaved), v

    x, weight, bias = make(samples, tokens, 1032), make(sum(widths), 1032, scale=0.03), make(sum(widths))
    tables = [None if turning == "none" else make(table_samples, tokens, dim // 2) for _ in range(2)]
    gains = [make(dim) if "normalised" in turning else None for _ in "qk"]
    parameters = [each for pair in zip(weight.split(widths), bias.split(widths), strict=True) for each in pair]
    outs = [make(samples, tokens + 12, width) for width in widths]
    before = [out.clone() for out in outs]
    ops._linear_into(x, *parameters, *outs, 7, *tables, 5, 3, *gains, 0.1, 1.0, interleaved)
    compare(tuple(out[:, 7:-5] for out in outs), plain, x, weight, bias, *tables, *gains)
    for old, new in zip(before, outs, strict=True):
        assert torch.equal(old[:, :7], new[:, :7]) and torch.equal(old[:, -5:], new[:, -5:])
    for start in (-1, 13):
        with pytest.raises(ValueError, match=f"out0 must be contiguous, with room for {tokens} tokens"):
            ops._linear_into(x, *parameters, *outs, start)


@pytest.mark.slow_unless("fp32")
@pytest.mark.parametrize(("samples", "tokens"), [(1, 1), (3, 1), (2, 5), (64, 1), (14, 5)])
@pytest.mark.parametrize(("dim", "depth"), [(24, 136), (64, 2056), (128, 1024)])
@pytest.mark.parametrize("has_gains", [False, True])
def test_projections_with_rotary_and_a_cache_after(make, device, samples, tokens, dim, depth, has_gains):
    def plain(x, weight, bias, cos, sin, q_gain, k_gain, x_gain):
        q, k, v = reference.linear(normalised(x, x_gain), weight, bias).split(widths, -1)
        return turned_heads(q, cos, sin, q_gain), turned_heads(k, cos, sin, k_gain), v

    widths, slots = [5 * dim, 3 * dim, 3 * dim], torch.tensor([8, 2, 3, 0, 5][:tokens], device=device)
    x, weight, bias = make(samples, tokens, depth), make(sum(widths), depth, scale=depth**-0.5), make(sum(widths))
    tables = [make(samples, tokens, dim // 2) for _ in range(2)]
    gains = [make(size) if has_gains else None for size in (dim, dim, depth)]
    parameters = [each for pair in zip(weight.split(widths), bias.split(widths), strict=True) for each in pair]
    caches = make(samples, 3, 9, dim), make(samples, 9, 3, dim).transpose(1, 2)
    before = [cache.clone() for cache in caches]
    q = ops._linear_cache_rotary(x, *parameters, *caches, slots, *tables, *gains[:2], 0.1, 1.0, gains[2], 0.1, 1.0)
    written = [cache[:, :, slots].transpose(1, 2).flatten(2) for cache in caches]
    compare((q, *written), plain, x, weight, bias, *tables, *gains)
    for old, new in zip(before, caches, strict=True):
        assert torch.equal(old.index_fill(2, slots, 0), new.index_fill(2, slots, 0))


@pytest.mark.parametrize(("heads", "dim"), [(12, 128), (3, 40), (5, 6), (1, 2), (320, 128)])
@pytest.mark.parametrize("table_rows", [(1, 37), (3, 37), (3, 1)])
@pytest.mark.parametrize("table_type", [None, torch.float32])
def test_a_norm_across_the_heads_with_rotary_after(make, heads, dim, table_rows, table_type):
    def plain(x, gain, cos, sin):
        return turned_heads(normalised(x, gain), cos, sin, None, True).to(x.dtype)

    x, gain = make(3, 37, heads * dim), make(heads * dim)
    cos, sin = (make(*table_rows, dim // 2).to(table_type or x.dtype) for _ in range(2))
    for tables in ((cos, sin), (cos, sin[:1].expand_as(cos))):
        compare(ops._norm_rotary(x, gain, 0.1, 1.0, *tables), plain, x, gain, *tables)


@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize(("depth", "columns"), [(1032, 64), (4096, 9000), (8200, 8500)])
def test_a_norm_before_deep_weights(make, device, rows, depth, columns):
    """A block has room for only so much of the normalised rows."""
    x, gain = make(rows, depth), make(depth)
    weight = make(columns if device == "cuda" else 8, depth, scale=depth**-0.5)
    actual = ops._linear(x, weight, None, "none", gain=gain, eps=0.1, gain_offset=1.0)
    compare(actual, lambda x, gain, weight: reference.linear(normalised(x, gain), weight), x, gain, weight)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_projections_with_rotary_after_take_tables_in_any_layout(make, layout):
    def plain(x, weight, cos, sin):
        return turned_heads(reference.linear(x, weight), cos, sin, None)

    x, weight, cos, sin = make(2, 90, 64), make(128, 64, scale=0.1), make(2, 90, 32), make(2, 90, 32)
    for tables in ((LAYOUTS[layout](cos), LAYOUTS[layout](sin)), (cos, LAYOUTS[layout](sin))):
        compare(ops._linear_rotary(x, weight, *[None] * 5, *tables, 1, 1)[0], plain, x, weight, *tables)


@pytest.mark.parametrize("slot", [-1, 9])
def test_a_slot_outside_the_cache_is_an_error(slot):
    x, caches = torch.ones(1, 1, 1, 2), torch.zeros(2, 1, 1, 9, 2)
    with pytest.raises(ValueError, match=f"index {slot} is out of bounds for a cache of 9 tokens"):
        ops._cache_rotary(x, x, x, *caches, torch.tensor([slot]), x, x, False, True, 0)
    assert not caches.any()


@pytest.mark.parametrize(("dim", "length"), [(64, 400), (128, 400), (32, 200), (64, 100)])
@pytest.mark.parametrize(
    ("window", "by_query", "biased"), [(None, False, False), (70, False, True), (None, True, False)]
)
def test_packed_rows_keep_their_positions(make, device, dtype, dim, length, window, by_query, biased):
    need_attention(device, dtype)
    kept = torch.rand(4, length, device=device) > 0.3
    kept[0, length // 3 :], kept[1, 1 : length * 5 // 8], kept[2], kept[3] = False, False, False, True
    mask = torch.rand(4, 1, length if by_query else 1, length, device=device) > 0.1
    mask &= kept[:, None, None]
    q, k, v = (make(4, heads, length, dim) for heads in (4, 2, 2))
    bias = make(4, length, length) if biased else None

    def plain(q, k, v, bias):
        y = reference.attention(q, k, v, mask, window_left=window or -1, window_right=9 if window else -1, bias=bias)
        return y.transpose(1, 2)[kept]

    band = (-window, 9) if window else (None, None)
    packing = offsets(kept.sum(1).tolist(), device), kept.nonzero()[:, 1].contiguous()
    plan = ops._packed_attention_plan(mask, *packing, *band)
    rows = (x.transpose(1, 2)[kept] for x in (q, k, v))
    compare(ops._packed_attention(*rows, *packing, length, None, 0.0, *band, *plan, bias, None), plain, q, k, v, bias)
