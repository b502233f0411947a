"""Attention with sinks, and the models whose attention needs them or other head sizes."""

import math

import pytest
import torch

from tests.rewrite.harness import Rewritten, check
from tests.rewrite.models import LAYERS, assert_matches_eager, batch, build
from tests.rewrite.test_attention import LOWEST, additive, inputs  # noqa: F401
from tests.tensors import need_attention
from tests.training.harness import assert_trains_like_eager, labelled, step

MODELS = ["gpt_oss", "deepseek_v3", "gemma4_text"]


def joined(scores, sinks, first=False):
    column = sinks.expand(*scores.shape[:-1], 1)
    return torch.cat([column, scores] if first else [scores, column], -1)


def by_head(k):
    return k[0, :, :1, :1]


def shifted(x):
    return x - x.max(-1, keepdim=True).values


SPELLINGS = {
    "last": lambda s, k, m: joined(s, by_head(k)).softmax(-1)[..., :-1],
    "first": lambda s, k, m: joined(s, by_head(k), first=True).softmax(-1)[..., 1:],
    "by the keys' count": lambda s, k, m: shifted(joined(s, by_head(k))).softmax(-1)[..., :16],
    "one for all heads": lambda s, k, m: joined(s, k[0, 0, 0, 0]).softmax(-1)[..., :-1],
    "-inf fill": lambda s, k, m: joined(s.masked_fill(~m, -math.inf), by_head(k)).softmax(-1)[..., :-1],
    "finite fill": lambda s, k, m: joined(s + additive(m, s, LOWEST), by_head(k)).softmax(-1)[..., :-1],
    "finite fill and no sink": lambda s, k, m: joined(s.masked_fill(~m, LOWEST), by_head(k) - math.inf).softmax(-1)[
        ..., :-1
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(inputs, name):
    check(lambda q, k, v, m: SPELLINGS[name](q @ k.mT * 0.2, k, m) @ v, *inputs, attention=1)


@pytest.mark.parametrize(
    ("reason", "weights"),
    [
        ("another axis than the heads", lambda s, k: joined(s, k[0, 0, :, :1]).softmax(-1)[..., :-1]),
        ("another axis than the heads", lambda s, k: joined(s, k[:, :1, :1, :1]).softmax(-1)[..., :-1]),
        ("do not recognise", lambda s, k: joined(s, by_head(k)).softmax(-1)[..., 1:]),
        ("do not recognise", lambda s, k: (joined(s, by_head(k)) * 2).softmax(-1)[..., :-1]),
        ("not over the keys", lambda s, k: joined(s, by_head(k)).softmax(-2)[..., :-1]),
    ],
)
def test_what_only_looks_like_a_sink(inputs, reason, weights):
    check(lambda q, k, v, m: weights(q @ k.mT * 0.2, k) @ v, *inputs, skipped=reason)


def test_the_sinks_weight_is_read(inputs):
    def attend(q, k, v, m):
        weights = joined(q @ k.mT * 0.2, by_head(k)).softmax(-1)
        return weights[..., :-1] @ v + weights[..., -1:]

    check(attend, *inputs, skipped="read elsewhere")


@pytest.mark.slow_unless("False")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_models(device, name, dynamic):
    need_attention(device, torch.bfloat16)
    model, given, backend = build(name, device, torch.bfloat16), batch(device), Rewritten()
    output = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)(**given)
    assert backend.report.fused["attention"] == LAYERS, str(backend.report)
    assert all(plan.args[0].meta["val"].shape[2] == 1 for plan in backend.calls("_attention_plan"))
    assert_matches_eager(output, model, given)


@pytest.mark.slow_unless("gpt_oss")
@pytest.mark.parametrize("name", MODELS)
def test_training(device, name):
    need_attention(device, torch.float32)
    (model, given), backend = labelled(name, device, experts_implementation="batched_mm"), Rewritten()
    with torch.enable_grad():
        assert_trains_like_eager(step(torch.compile(model, backend=backend), model, given), model, given)
    assert backend.report.fused["attention"] == LAYERS, str(backend.report)
