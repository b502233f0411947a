"""Rotary is found by what it computes. The tables are random, so nothing holds only because cos^2 + sin^2 is 1."""

from functools import partial

import pytest
import torch

from tests.accuracy import assert_accurate, gradients, widen
from tests.rewrite.harness import Rewritten, check, wide
from tests.tensors import random

SIZE = 16  # of the tokens, the heads and the channels


def pairs(x):
    return x.unflatten(-1, (-1, 2))


def halves(table):
    return table[..., : SIZE // 2]


def stacked_pairs(x, cos, _):
    x, table = pairs(wide(x)), pairs(cos)
    a, b = x[..., 0] * table[..., 0] - x[..., 1] * table[..., 1], x[..., 1] * table[..., 0] + x[..., 0] * table[..., 1]
    return torch.stack([a, b], -1).flatten(3)


def by_complex(x, cos, sin, back=False):
    table = torch.complex(wide(halves(cos)), wide(halves(sin)))
    turned = (table.conj() if back else table) * torch.view_as_complex(pairs(wide(x)))
    return torch.view_as_real(turned).flatten(3).type_as(x)


def complex_halves(x, cos, sin):
    turned = torch.complex(*wide(x).chunk(2, -1)) * torch.complex(wide(halves(cos)), wide(halves(sin)))
    return torch.cat([turned.real, turned.imag], -1)


def matrices(cos, sin):
    return torch.stack([pairs(cos), pairs(sin)], -1)


def by_columns(x, cos, sin):
    table, rows = matrices(cos, sin), x.reshape(*x.shape[:-1], -1, 1, 2)
    return (table[..., 0] * rows[..., 0] + table[..., 1] * rows[..., 1]).reshape(*x.shape)


def strided_writes(x, cos, sin):
    (a, b), cos, sin = pairs(x).unbind(-1), wide(cos)[..., 0::2], wide(sin)[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def backwards(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), halves(cos), halves(sin)
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3)


def three_pieces(x, cos, sin):
    a, b, cos, sin = x[..., :4], x[..., 4:8], cos[..., :4], sin[..., :4]
    return torch.cat([-b * sin + cos * a, b * cos + a * sin, x[..., 8:]], -1)


def exchanged(x):
    return pairs(x).flip(-1).flatten(-2)


def three_axes(x, cos, sin):
    parts = (each.split([4, 6, 6], -1) for each in (x, cos, sin))
    return torch.cat([x * cos + exchanged(x) * sin for x, cos, sin in zip(*parts, strict=True)], -1)


SPELLINGS = {
    "stacked pairs": stacked_pairs,
    "complex": by_complex,
    "complex, backwards": partial(by_complex, back=True),
    "complex halves": complex_halves,
    "matrices by columns": by_columns,
    "matrices by a sum": lambda x, cos, sin: (matrices(cos, sin) * pairs(x)[..., None, :]).sum(-1).flatten(-2),
    "matrices by a product": lambda x, cos, sin: (matrices(cos, sin) @ pairs(x)[..., None]).flatten(3),
    "strided writes": strided_writes,
    "backwards": backwards,
    "backwards by channel": lambda x, cos, sin: x * cos - torch.cat([x[..., 8:] * -1, x[..., :8]], -1) * sin,
    "rolled, with the signs in the table": lambda x, cos, sin: torch.addcmul(x * cos, x.roll(8, -1), sin),
    "flipped pairs": lambda x, cos, sin: x * cos + exchanged(x) * sin,
    "in fp64": lambda x, cos, sin: (x.double() * cos.double() + x.double().roll(8, 3) * sin.double()).to(x.dtype),
    "three pieces": three_pieces,
    "three axes": three_axes,
}


@pytest.fixture
def inputs(device):
    shapes = (2, SIZE, SIZE, SIZE), (2, SIZE, 4, SIZE), (SIZE, 1, SIZE), (SIZE, 1, SIZE)
    return [random(*shape, device=device, dtype=torch.float32) for shape in shapes]


def on_both(rotate):
    return lambda q, k, cos, sin: (rotate(q, cos, sin), rotate(k, cos, sin))


@pytest.mark.slow_unless("static")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(inputs, name, dynamic):
    graph = check(on_both(SPELLINGS[name]), *(x.bfloat16() for x in inputs), rotary=1, dynamic=dynamic)
    assert not any(graph.calls(op) for op in ("mul", "matmul", "copy_"))


@pytest.mark.parametrize("name", SPELLINGS)
@torch.enable_grad()
def test_gradients_reach_x_and_the_tables(inputs, name):
    function, backend = on_both(SPELLINGS[name]), Rewritten()
    inputs = [x.bfloat16() for x in inputs]
    torch.compiler.reset()
    actual = gradients(torch.compile(function, backend=backend, fullgraph=True), *inputs)
    assert backend.report.fused["rotary"] == 1
    assert_accurate(actual, gradients(function, *inputs), gradients(function, *widen(inputs)))


@pytest.mark.parametrize("axis", [-1, -2])
def test_diffusers(inputs, axis):
    apply_rotary_emb = pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb

    def rotate(x, cos, sin):
        return apply_rotary_emb(x, (cos[:, 0], sin[:, 0]), use_real_unbind_dim=axis, sequence_dim=1)

    check(on_both(rotate), *(x.bfloat16() for x in inputs), rotary=1)


@pytest.mark.parametrize("name", ["complex, backwards", "strided writes"])
def test_through_inductor(inputs, reports, name):
    function = on_both(SPELLINGS[name])
    actual = torch.compile(function, backend="fusedops", fullgraph=True)(*inputs)
    assert_accurate(actual, function(*inputs), function(*widen(inputs)))
    assert reports[0].fused["rotary"] == 1


def test_a_reshape_that_merges_the_heads_comes_after_it(inputs):
    q, _, cos, sin = inputs
    check(
        lambda x, cos, sin: SPELLINGS["flipped pairs"](x.view(q.shape), cos, sin).flatten(2),
        q.flatten(2),
        cos,
        sin,
        rotary=1,
    )


def test_tables_as_large_as_x_on_either_side(inputs):
    q = inputs[0]
    check(lambda x, cos, sin: cos * x + exchanged(x) * sin, q, torch.randn_like(q), torch.randn_like(q), rotary=1)


def read_between_the_writes(x, cos, sin):
    out, (a, b) = torch.zeros_like(x), pairs(x).unbind(-1)
    out[..., 0::2] = a * halves(cos) - b * halves(sin)
    out[..., 1::2] = out[..., 0::2] * halves(sin) + b * halves(cos)
    return out


def changed_between_the_writes(x, cos, sin):
    out, (a, b) = torch.zeros_like(x), pairs(x).unbind(-1)
    out[..., 0::2] = even = a * halves(cos) - b * halves(sin)
    even[0] = 0
    out[..., 1::2] = a * halves(sin) + b * halves(cos)
    return out, even


def view_of_a_conjugate(x, cos, _):
    table = torch.view_as_complex(pairs(cos)).conj()[None]
    return torch.view_as_real(torch.view_as_complex(pairs(x)) * table).flatten(3)


def to_halves(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], halves(cos), halves(sin)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_neighbours_that_are_written_half_a_head_apart(inputs, dynamic):
    def both(q, k, cos, sin):
        return to_halves(q, cos, sin), to_halves(k, cos, sin)

    assert len(check(both, *inputs, rotary=1, dynamic=dynamic).calls("_rotary")) == 1


UNKNOWN = "a spelling that we do not recognise"
OTHERS = {
    "read between the writes": (read_between_the_writes, UNKNOWN),
    "changed between the writes": (changed_between_the_writes, UNKNOWN),
    "through an integer": (lambda x, cos, sin: x * cos + x.roll(8, -1).int().to(x.dtype) * sin, UNKNOWN),
    "heads exchanged too": (lambda x, cos, sin: x * cos + x.roll([8, 1], [-1, -2]) * sin, UNKNOWN),
    "rolled as one row": (lambda x, cos, sin: x * cos + x.roll(8) * sin, UNKNOWN),
    "pairs of tokens": (lambda x, cos, sin: x * cos + exchanged(x.mT).mT * sin, UNKNOWN),
    "a view of a conjugate": (view_of_a_conjugate, "a view of a conjugate"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_only_looks_like_it(inputs, name):
    (function, reason), (q, _, cos, sin) = OTHERS[name], inputs
    assert len(check(function, q, cos, sin, skipped=reason).report.skipped) == 1
