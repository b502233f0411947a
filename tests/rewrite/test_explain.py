"""`explain` hides nothing: what looks like one of our ops and is not fused has a reason and a line."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.attention.flex_attention import flex_attention

import fusedops
from tests.rewrite.models import GROUPED, LAYERS, batch


def lines_of(function):
    lines, start = inspect.getsourcelines(function)
    return [f"{__file__}:{start + index}" for index in range(len(lines))]


def test_a_near_miss_in_a_model_names_the_models_line():
    config = hf.GptOssConfig(**GROUPED, num_local_experts=2, num_experts_per_tok=1, attn_implementation="eager")
    report = fusedops.explain(hf.GptOssModel(config).eval(), **batch("cpu"), output_attentions=True)
    misses = [miss for miss in report.skipped if miss.family == "attention"]
    assert len(misses) == LAYERS and all("modeling_gpt_oss.py:" in miss.source for miss in misses), str(report)
    assert "are returned" in misses[0].reason


def by_hand(q):
    weights = (q @ q.mT).exp()
    return weights / weights.sum(-1, keepdim=True) @ q


ATTENTIONS = {
    "flex_attention": lambda q: flex_attention(q, q, q, lambda score, *_: score.sin()),
    "exp": by_hand,
    "clamp": lambda q: (q @ q.mT).clamp(-5, 5).softmax(-1) @ q,
    "directly": lambda q: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, q, q)[0],
    "torch.func": lambda q: torch.vmap(lambda x: F.scaled_dot_product_attention(x, x, x))(q),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_that_is_not_fused(name):
    [miss] = fusedops.explain(ATTENTIONS[name], torch.randn(2, 2, 6, 16)).skipped
    assert miss.family == "attention" and name in miss.reason and miss.source in lines_of(ATTENTIONS[name]), miss


def as_complex(x, cos, sin):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)).flatten(-2)


def stacked_pairs(x, cos, sin):
    pairs = x.unflatten(-1, (-1, 2))
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def unbound(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos.repeat_interleave(2, -1) + torch.stack([-b, a], -1).flatten(-2) * sin.repeat_interleave(2, -1)


def matrices(x, cos, sin):
    table, pairs = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2)), x.unflatten(-1, (-1, 1, 2))
    return (table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]).flatten(-2)


def strided_writes(x, cos, sin):
    y = torch.empty_like(x)
    y[..., ::2] = x[..., ::2] * cos - x[..., 1::2] * sin
    y[..., 1::2] = x[..., ::2] * sin + x[..., 1::2] * cos
    return y


def backwards(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos.repeat(1, 2) + torch.cat([b, -a], -1) * sin.repeat(1, 2)


@pytest.mark.parametrize("rotate", [as_complex, stacked_pairs, unbound, matrices, strided_writes, backwards])
def test_rotary_that_is_fused_is_no_near_miss(rotate):
    report = fusedops.explain(rotate, torch.randn(2, 2, 6, 16), *torch.randn(2, 6, 8))
    assert report.fused["rotary"] == 1 and not report.skipped, str(report)


def left_complex(x, cos, sin):
    return torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)


def mirrored(x, cos, sin):
    return x * cos.repeat(1, 2) + x.flip(-1) * sin.repeat(1, 2)


@pytest.mark.parametrize("rotate", [left_complex, mirrored])
def test_rotary_that_is_not_fused(rotate):
    [miss] = fusedops.explain(rotate, torch.randn(2, 2, 6, 16), *torch.randn(2, 6, 8)).skipped
    assert miss.family == "rotary" and miss.source in lines_of(rotate), miss


def test_mixtures_and_routers_are_no_near_misses():
    def function(x, y, w):
        a, b = F.linear(x, w).chunk(2, -1)
        return x * y.sigmoid() + x * y.tanh(), a.sigmoid() * y[:, :4] + b.sigmoid() * a, (x @ w).softmax(-1).topk(2)

    assert not fusedops.explain(function, *torch.randn(3, 8, 8)).skipped


def test_graph_breaks_are_counted_once_each():
    def inner(x):
        torch._dynamo.graph_break()
        return x.sin()

    def outer(x):
        x = inner(inner(x + 1))
        torch._dynamo.graph_break()
        return x.cos()

    report = fusedops.explain(outer, torch.ones(3))
    assert (report.graph_breaks, report.first_break) == (2, lines_of(inner)[1]) and "graph breaks: 2" in str(report)
    assert fusedops.explain(torch.sin, torch.ones(3)).graph_breaks == 0


def reshaping(x):
    y = F.layer_norm(x, [4]) * 2
    return y.unsqueeze_(0)


def test_the_refusal_of_a_whole_graph_names_its_line():
    [miss] = fusedops.explain(reshaping, torch.randn(3, 4)).skipped
    assert miss.family == "graph" and miss.source == lines_of(reshaping)[2]
