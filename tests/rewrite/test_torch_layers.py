"""The layers of torch.nn."""

import copy

import pytest
import torch
from torch import nn

from tests.accuracy import assert_accurate, widen
from tests.rewrite.harness import Rewritten
from tests.tensors import need_attention

LENGTH = 9


def check_layer(layer, call, *inputs, **wanted):
    for parameter in layer.eval().to(inputs[0].device).parameters():
        parameter.normal_(std=0.5 if parameter.dim() == 1 else 0.15)
    backend = Rewritten()
    actual = torch.compile(call, backend=backend)(layer, *inputs)
    assert {family: count for family, count in backend.report.fused.items() if count} == wanted, str(backend.report)
    assert_accurate(actual, call(layer, *inputs), call(copy.deepcopy(layer).double(), *widen(inputs)))
    return backend.report


@pytest.fixture
def x(device):
    need_attention(device, torch.float32)
    return torch.randn(LENGTH, LENGTH, 32, device=device)


def masks(kind, device):
    padding = torch.arange(LENGTH, device=device) > torch.arange(LENGTH, device=device)[:, None] // 2 + 1
    later = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    return padding if "padding" in kind else None, later if "causal" in kind else None


KINDS = ["none", "padding", "causal", "padding and causal"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [{"batch_first": True}, {"batch_first": True, "norm_first": True, "activation": "gelu"}, {"bias": False}],
    ids=["fast path", "fast path, norm first", "slow path"],
)
def test_encoder_layer(x, options, kind):
    layer = nn.TransformerEncoderLayer(32, 4, 64, layer_norm_eps=0.1, **options)
    call = lambda layer, x, padding, mask: layer(x, mask, padding)  # noqa: E731
    check_layer(layer, call, x, *masks(kind, x.device), attention=1, norm=2, linear=1)


def test_a_whole_transformer(x):
    model = nn.Transformer(32, 4, 2, 2, 64, batch_first=True)
    check_layer(model, lambda model, x: model(x, x[:, :5]), x, attention=6, norm=12, linear=4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("crosses", [False, True])
def test_multihead_attention(x, kind, need_weights, crosses):
    def call(layer, x, padding, mask):
        memory = x.flip(0) if crosses else x
        return layer(x, memory, memory, padding, need_weights, mask)[0]

    check_layer(nn.MultiheadAttention(32, 4, batch_first=True), call, x, *masks(kind, x.device), attention=1)


def test_multihead_attention_says_how_to_drop_its_weights(x):
    report = check_layer(nn.MultiheadAttention(32, 4), lambda layer, x: layer(x, x, x), x)
    assert "need_weights=False" in report.skipped[0].advice


@pytest.mark.parametrize("options", [{}, {"eps": 0.5, "elementwise_affine": False}])
def test_rms_norm(x, options):
    check_layer(nn.RMSNorm(32, **options), lambda layer, x: layer(x + x.flip(0)), x, norm=1)
