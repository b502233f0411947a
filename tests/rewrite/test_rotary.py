from functools import partial

import pytest
import torch

from tests.rewrite.harness import Rewritten, check, wide
from tests.tensors import random


@pytest.fixture
def inputs(device):
    """The tables are random, so their halves differ and cos and sin have nothing to do with each other."""
    make = partial(random, device=device, dtype=torch.float32)
    return make(16, 16, 16, 16).transpose(1, 2), make(16, 4, 16, 16), make(16, 1, 16, 16), make(16, 1, 16, 16)


def neox(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def gptj(x, cos, sin):
    return sin * torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) + cos * x


def by_pair(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], 3)


def partly(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([neox(x[..., :width], cos, sin), x[..., width:]], -1)


def in_fp32(x, cos, sin):
    return neox(wide(x), cos, sin).to(x.dtype)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("rotate", "entries"), [(neox, 16), (gptj, 16), (by_pair, 8), (partly, 4), (in_fp32, 16)])
def test_q_and_k_become_one_launch(inputs, dtype, rotate, entries, dynamic):
    q, k, cos, sin = (x.to(dtype) for x in inputs)

    def both(q, k, cos, sin):
        return rotate(q, cos, sin), rotate(k, cos, sin)

    graph = check(both, q, k, cos[..., :entries], sin[..., :entries], rotary=1, dynamic=dynamic)
    assert not any(graph.calls(op) for op in ("cat", "stack", "mul", "to"))


@pytest.mark.parametrize(
    ("launches", "function"),
    [
        (1, lambda q, k, cos, sin: neox(q, cos[0, 0], sin[0, 0])),
        (1, lambda q, k, cos, sin: neox(q, cos[:, 0], sin[:, 0])),
        (1, lambda q, k, cos, sin: torch.cat([q[..., 4:], neox(q[..., :4], cos[..., :4], sin[..., :4])], -1)),
        (1, lambda q, k, cos, sin: torch.cat([neox(q[..., 4:8], cos[..., :4], sin[..., :4]), q[..., 4:]], -1)),
        (2, lambda q, k, cos, sin: (neox(q, cos, sin), neox(k, sin, cos))),
        (2, lambda q, k, cos, sin: (neox(q, cos, sin), gptj(k, cos, sin))),
        (2, lambda q, k, cos, sin: neox(neox(q, cos, sin), cos, sin)),
        (2, lambda q, k, cos, sin: (neox(q, cos, sin) * 2, neox(k, cos, sin))),
    ],
)
def test_rotations_that_stay_apart(inputs, launches, function):
    check(function, *inputs, rotary=launches)


def changed_between(q, k, cos, sin):
    turned = neox(q, cos, sin)
    cos[0] = 0
    return turned, neox(k, cos, sin)


def test_a_table_changed_between_q_and_k(inputs):
    check(changed_between, *inputs, rotary=2)


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("broadcast over the channels", lambda q, k, cos, sin: neox(q, cos[..., :1], sin[..., :1])),
        ("differ in shape", lambda q, k, cos, sin: neox(q, cos, sin[:1])),
        ("larger than", lambda q, k, cos, sin: neox(q[:1], cos, sin)),
    ],
)
def test_near_misses(inputs, reason, function):
    check(function, *inputs, skipped=reason)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, cos, sin: q * cos + torch.cat((-q[..., :8], q[..., 8:]), -1) * sin,
        lambda q, k, cos, sin: q * cos + torch.cat((-q[..., 4:], q[..., :4]), -1) * sin,
        lambda q, k, cos, sin: q * cos + torch.cat((-q[:, :, 8:], q[:, :, :8]), 2) * sin,
        lambda q, k, cos, sin: q * cos + torch.cat((-q[..., 1::2], q[..., ::2]), -1) * sin,
        lambda q, k, cos, sin: q * cos + torch.stack((-q[..., 8:], q[..., :8]), -1).flatten(-2) * sin,
        lambda q, k, cos, sin: torch.add(q * cos, torch.cat((-q[..., 8:], q[..., :8]), -1) * sin, alpha=2),
        lambda q, k, cos, sin: q * cos + q.roll(8, -2) * sin,
        lambda q, k, cos, sin: q * cos + q.flip(-1) * sin,
        lambda q, k, cos, sin: q.mT * cos + torch.cat((-q[..., 8:], q[..., :8]), -1) * sin,
    ],
)
def test_other_formulas_are_left_alone(inputs, function):
    check(function, *inputs, skipped="a spelling that we do not recognise")


def test_a_stack_of_two_numbers_is_no_near_miss(inputs):
    check(lambda q, k, cos, sin: torch.stack([q.amax(), k.amax()]), *inputs)


def test_gates_and_outer_products_are_no_near_misses(inputs):
    def gated(q, k, cos, sin):
        first, second = torch.cat([q, q * 2], -1).sigmoid().chunk(2, -1)
        return first * q + second * q.exp()

    def angles(q, k, cos, sin):
        places, frequencies = q[0, 0, :2, :3, None], k[0, 0, :2, None]
        return places[0] * frequencies[0] + places[1] * frequencies[1]

    check(gated, *inputs)
    check(angles, *inputs)


def test_a_result_that_is_rounded_and_widened_again_stays_rounded(inputs):
    def rounded(q, k, cos, sin):
        return neox(q.float(), cos.float(), sin.float()).bfloat16().float()

    backend = Rewritten()
    y = torch.compile(rounded, backend=backend)(*inputs)
    assert backend.report.fused["rotary"] == 1
    assert torch.equal(y, y.bfloat16().float())
    torch.testing.assert_close(y.bfloat16(), rounded(*inputs).bfloat16())
