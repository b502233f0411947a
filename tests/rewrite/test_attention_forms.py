"""Attention with more axes, with a mask applied twice, a clamp, a sink as a gate, or its channels first."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.rewrite.harness import check
from tests.rewrite.test_attention import LOWEST, additive, inputs  # noqa: F401
from tests.training.test_patterns import check as check_gradients


def windows(x):
    return x.unflatten(0, (2, 8))


def in_windows(q, k, v, m, step):
    return step(windows(q) @ windows(k).mT * 0.2, windows(m)).softmax(-1) @ windows(v)


def grouped(q, k, v, m):
    """GQA by broadcasting: [batch, K's heads, group, tokens, channels]"""
    scores = q.unflatten(1, (4, 4)) @ k[:, :4, None].mT * 0.2
    return scores.masked_fill(~m[:, None], LOWEST).softmax(-1) @ v[:, :4, None]


def twice(scores, hidden, fill, again=None):
    return scores.masked_fill(hidden, fill).softmax(-1).masked_fill(hidden if again is None else again, 0)


def hiding_too(m, like):
    """A bias that leaves some rows only the keys that the mask hides."""
    return additive(m.flip(0), like, LOWEST)


def floored(scores, floor=LOWEST):
    return torch.max(scores, torch.full((), floor, dtype=scores.dtype, device=scores.device)).softmax(-1)


def gated(scores, v, sinks, logged=None):
    gate = ((scores if logged is None else logged).logsumexp(-1) - sinks).sigmoid()
    return scores.softmax(-1) @ v * gate[..., None]


WITH_GRADIENTS = {
    "windows": lambda q, k, v, m: sdpa(windows(q), windows(k), windows(v), windows(m)),
    "six axes": lambda q, k, v, m: sdpa(*(x.unflatten(0, (2, 2, 4)) for x in (q, k, v)), is_causal=True),
    "a mask for each window": lambda *x: in_windows(*x, lambda s, m: s.masked_fill(~m[1], LOWEST)),
    "a mask for each image": lambda *x: in_windows(*x, lambda s, m: s.masked_fill(~m[:, 1:2], LOWEST)),
    "a bias for all windows": lambda q, *x: in_windows(q, *x, lambda s, m: s + q[None, :1]),
    "a bias for each window": lambda q, *x: in_windows(q, *x, lambda s, m: s + q[:8] + q[0]),
    "grouped heads": grouped,
    "one q for all samples": lambda q, k, v, m: sdpa(q[:1], k, v),
    "one K and V for all samples": lambda q, k, v, m: (q @ k[:1].mT * 0.2).softmax(-1) @ v[:1],
    "one V for all samples": lambda q, k, v, m: (q @ k.mT * 0.2).softmax(-1) @ v[:1],
    "channels first": lambda q, k, v, m: v @ (q.mT @ k * 0.2).masked_fill(~m, LOWEST).softmax(-1).mT,
    "channels first, by bmm": lambda q, k, v, m: v[0].bmm((q[0].mT.bmm(k[0]) * 0.2).softmax(2).permute(0, 2, 1)),
    "weights with the heads first": lambda q, k, v, m: (q @ k.mT * 0.2).softmax(-1).transpose(0, 1) @ v,
    "an idle dropout in place": lambda q, k, v, m: F.dropout((q @ k.mT * 0.2).softmax(-1), 0.5, False, True) @ v,
    "masked twice": lambda q, k, v, m: twice(q @ k.mT * 0.2, ~m, LOWEST) @ v,
    "masked twice with -inf": lambda q, k, v, m: twice(q @ k.mT * 0.2, ~m, -math.inf) @ v,
    "a sink's gate": lambda q, k, v, m: gated(q @ k.mT * 0.2, v, k[0, :, :1, 0]),
    "that with its axis kept": lambda q, k, v, m: (
        ((s := q @ k.mT * 0.2).logsumexp(-1, True) - k[0, :, :1, :1]).sigmoid() * (s.softmax(-1) @ v)
    ),
}
IN_INFERENCE = {
    "keys masked twice, and a bias": lambda q, k, v, m: (
        twice(q @ k.mT * 0.2 + hiding_too(m, q), ~m[:, :, :1], LOWEST) @ v
    ),
    "masked twice with -inf, and a bias": lambda q, k, v, m: twice(q @ k.mT * 0.2 + v, ~m, -math.inf) @ v,
    "clamped at the fill": lambda q, k, v, m: floored(q @ k.mT * 0.2 + additive(m, q, LOWEST)) @ v,
}
FORMS = WITH_GRADIENTS | IN_INFERENCE


@pytest.mark.parametrize("name", FORMS)
def test_forms(inputs, name):
    check(FORMS[name], *inputs, attention=1)


@pytest.mark.parametrize("name", ["a mask for each image", "one q for all samples"])
def test_dynamic_sizes(inputs, name):
    check(FORMS[name], *inputs, dynamic=True, attention=1)


@pytest.mark.parametrize("name", FORMS)
def test_gradients(inputs, name):
    *floats, mask = inputs
    outcome = {"attention": 1} if name in WITH_GRADIENTS else {"skipped": "clamp" if "clamp" in name else "masked"}
    with torch.enable_grad():
        check_gradients(lambda q, k, v: FORMS[name](q, k, v, mask), *floats, **outcome)


def test_a_learned_sinks_gate_gives_zeros_in_a_row_with_no_key(inputs):
    sinks = torch.nn.Parameter(inputs[0][0, 0, :, :1].clone())
    check(lambda q, k, v, m: gated(q @ k.mT * 0.2 + additive(m, q, LOWEST), v, sinks), *inputs, attention=1)


def mask_changed_in_between(q, k, v, m):
    hidden = ~m
    weights = (q @ k.mT).masked_fill(hidden, LOWEST).softmax(-1)
    hidden[0] = True
    return weights.masked_fill(hidden, 0) @ v


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("another mask", lambda q, k, v, m: twice(q @ k.mT, ~m, LOWEST, again=m) @ v),
        ("another mask", lambda q, k, v, m: (q @ k.mT).softmax(-1).masked_fill(m, 0) @ v),
        ("another mask", lambda q, k, v, m: ((q @ k.mT).masked_fill(m, LOWEST) + v).softmax(-1).masked_fill(m, 0) @ v),
        ("another mask", lambda q, k, v, m: (q @ k.mT).where(m, LOWEST).softmax(-1).masked_fill(m, 0) @ v),
        ("changed in place", mask_changed_in_between),
        ("may hide keys too", lambda q, k, v, m: twice(q @ k.mT + hiding_too(m, q), ~m, LOWEST) @ v),
        ("do not recognise", lambda q, k, v, m: (q @ k.mT).masked_fill(m, LOWEST).softmax(-1).masked_fill(m, 1) @ v),
        ("do not recognise", lambda q, k, v, m: (q @ k.mT).softmax(-1).mT @ v),
        ("do not recognise", lambda q, k, v, m: (q @ k.mT).softmax(-1).transpose(1, 2) @ v),
        ("read elsewhere", lambda q, k, v, m: (v @ (weights := (q @ k.mT).softmax(-1)).mT) + weights),
        ("clamped", lambda q, k, v, m: floored(q @ k.mT + additive(m, q, LOWEST), -1.0) @ v),
        ("clamped", lambda q, k, v, m: floored(q @ k.mT + additive(m, q, -math.inf)) @ v),
        ("clamped", lambda q, k, v, m: floored(q @ k.mT + additive(m, q, LOWEST) + hiding_too(m, q)) @ v),
        ("may be NaN", lambda q, k, v, m: gated((q @ k.mT).masked_fill(~m, -math.inf), v, k[0, :, :1, 0])),
        ("another axis", lambda q, k, v, m: gated(q @ k.mT, v, k[0, 0, 0])),
        ("read elsewhere", lambda q, k, v, m: gated(s := q @ k.mT, v, k[0, :, :1, 0], s * 2)),
        ("read elsewhere", lambda q, k, v, m: gated((s := q @ k.mT) - s.amax(-1, True), v, k[0, :, :1, 0])),
    ],
)
def test_near_misses(inputs, reason, function):
    check(function, *inputs, skipped=reason)
