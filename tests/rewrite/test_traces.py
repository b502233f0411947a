"""The rewrite leaves no trace: no guard, no recompile, no tensor in the caller's hooks, and no time beyond linear."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.patterns.attention import masks
from fusedops.patterns.padding import axes
from tests.rewrite.harness import Rewritten, check
from tests.tensors import need_attention

DECLINED = {
    "a product over a length": lambda a: a.T @ a / a.shape[0],
    "a product plus a length": lambda a: F.linear(a, a[:1].expand(8, 8)) + a.shape[0],
    "halves of a length": lambda a: torch.cat([-a.T[:, a.shape[0] // 2 :], a.T[:, : a.shape[0] // 2]], -1),
    "a softmax over the queries": lambda a: (a @ a.T / a.shape[0]).softmax(0) @ a,
    "a root that is no norm": lambda a: torch.rsqrt(a.mean(-1) + a.shape[0]),
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_declined_match_fixes_no_size(name):
    def function(a):
        return DECLINED[name](a), F.layer_norm(a, [8])

    backend = Rewritten()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for length in range(10, 34, 2):
        a = torch.randn(length, 8)
        torch.testing.assert_close(compiled(a), function(a))
    assert len(backend.graphs) == 2


SCALINGS = {
    "divided": lambda q, heat: (q @ q.mT / heat).softmax(-1) @ q,
    "on q": lambda q, heat: ((q * heat) @ q.mT).softmax(-1) @ q,
    "with the head size": lambda q, heat: (q @ q.mT * (heat / math.sqrt(q.shape[-1]))).softmax(-1) @ q,
    "before a softcap": lambda q, heat: ((q @ q.mT / heat).tanh() * 5).softmax(-1) @ q,
    "by the length": lambda q, heat: (q @ q.mT / q.shape[-2]).softmax(-1) @ q,
}


@pytest.mark.slow_unless("divided|length")
@pytest.mark.parametrize("name", SCALINGS)
def test_a_scale_that_changes_is_an_argument(device, name, reports):
    need_attention(device, torch.float32)
    if name == "with the head size" and torch.__version__ < "2.13":
        pytest.skip("this torch's AOTAutograd guards on a float that is divided by a number, under any backend")
    compiled = torch.compile(SCALINGS[name], backend="fusedops", fullgraph=True)
    for step in range(12):
        inputs = torch.randn(1, 2, 9 + step, 8, device=device), 0.3 + step / 7
        torch.testing.assert_close(compiled(*inputs), SCALINGS[name](*inputs), atol=1e-4, rtol=1e-4)
    assert len(reports) <= 3 and all(report.fused["attention"] == 1 for report in reports)


class Annealed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 0.5

    def forward(self, q):
        return (q @ q.mT * self.scale).softmax(-1) @ q


def test_a_modules_scale_is_a_constant_until_it_changes():
    module, backend, q = Annealed(), Rewritten(), torch.randn(2, 3, 6, 8)
    compiled = torch.compile(module, backend=backend, dynamic=True, fullgraph=True)
    for step in range(12):
        module.scale = 0.5 + step / 20
        torch.testing.assert_close(compiled(q), module(q))
    assert [call.args[3] for call in backend.calls("_flash_attention")] == [0.5, 1.0]


def test_the_callers_hooks_see_only_real_tensors():
    """As with `layer.compile()` under transformers' gradient checkpointing."""

    def layer(x, w):
        return F.layer_norm(F.gelu(F.linear(x, w)), [16]).sin()

    x, w = (torch.randn(size, 16, requires_grad=True) for size in (5, 16))
    with torch.enable_grad():
        results = [checkpoint(f, x, w, use_reentrant=False) for f in (torch.compile(layer, backend="fusedops"), layer)]
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in results), atol=1e-4, rtol=1e-4)


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or function(*args))
    return calls


def test_a_value_with_many_paths_to_it_is_visited_once(monkeypatch):
    depth = 18

    def function(x, w, real):
        places = torch.arange(6)
        for _ in range(depth):
            x, real, places = x + F.linear(x, w).tanh(), real & real, places + places
        q, k = (F.linear(x + n, w)[:, None] for n in range(2))
        return F.scaled_dot_product_attention(q, k, k, real[:, None, None] & (places >= places[:, None]))

    steps = counted(monkeypatch, axes, "links"), counted(monkeypatch, masks, "_is_settled")
    inputs = torch.randn(2, 6, 8), torch.randn(8, 8), torch.ones(2, 6, dtype=torch.bool)
    assert fusedops.explain(function, *inputs, options={"skip_padding": True}).packed == 1
    assert all(0 < len(each) < 100 * depth for each in steps)


@pytest.mark.parametrize("gain", ["weight", "bias"])
def test_a_gain_that_depends_on_the_sum(gain):
    def function(x, residual):
        total = x + residual
        return F.layer_norm(total, [64], **{gain: total.mean(0)}), total * 2

    check(function, torch.randn(4, 64), torch.randn(4, 64), norm=1)
