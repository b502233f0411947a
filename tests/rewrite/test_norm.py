from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.rewrite.harness import Rewritten, check, wide
from tests.tensors import random

WIDTH = 16  # every axis has this size, so that no shape check can stand in for reading the graph


@pytest.fixture
def make(device):
    return partial(random, device=device, dtype=torch.float32)


@pytest.fixture
def inputs(make):
    return make(WIDTH, WIDTH, WIDTH), make(WIDTH, WIDTH, WIDTH), make(WIDTH), make(WIDTH)


def llama(x, w, eps=1e-3, axis=-1):
    h = wide(x)
    return w * (h * torch.rsqrt(h.pow(2).mean(axis, keepdim=True) + eps)).to(x.dtype)


def centered(x):
    return x - x.mean(-1, keepdim=True)


SPELLINGS = {
    "layer_norm": lambda x, w, b: F.layer_norm(x, [WIDTH], w, b, 1e-2),
    "no gain": lambda x, w, b: F.layer_norm(x, [WIDTH]),
    "gain outside": lambda x, w, b: F.layer_norm(x, [WIDTH]) * w + b,
    "rms_norm with its default epsilon": lambda x, w, b: F.rms_norm(x * 1e-3, [WIDTH], w),
    "llama": lambda x, w, b: llama(x, w),
    "t5": lambda x, w, b: w * (x * torch.rsqrt(wide(x).pow(2).mean(-1, keepdim=True) + 0.1)).to(w.dtype),
    "gemma": lambda x, w, b: (llama(wide(x), 1.0 + wide(w))).type_as(x),
    "gain first": lambda x, w, b: w * x * (0.1 + (x * x).mean(2, True)) ** -0.5,
    "division": lambda x, w, b: x / torch.sqrt(x.square().mean(-1, keepdim=True) + 0.1) * w[None, None],
    "centered": lambda x, w, b: w * (centered(x) / (centered(x).pow(2).mean(-1, keepdim=True) + 0.1).sqrt()) + b,
    "variance": lambda x, w, b: centered(x) * torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + 0.1) * w + b,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(inputs, dtype, name):
    def block(x, residual, w, b):
        return SPELLINGS[name](F.dropout(x, 0.5, training=False) + residual, w, b)

    graph = check(block, *(x.to(dtype) for x in inputs), norm=1)
    assert not any(graph.calls(op) for op in ("layer_norm", "rms_norm", "mean", "var", "_add_norm"))


def test_the_add_is_swallowed_and_its_sum_kept_for_other_readers(inputs):
    def block(x, residual, w, b):
        total = x + residual
        return llama(total, w) + total, total

    graph = check(block, *inputs, norm=1)
    assert len(graph.calls("_add_norm")) == len(graph.calls("add")) == 1


def add_norm(x, residual, w, b):
    return F.layer_norm(x + residual, [WIDTH], w, b)


def read_before(x, residual, w, b):
    total = x + residual
    return total * 2, F.layer_norm(total, [WIDTH], w, b)


def written_afterwards(x, residual, w, b):
    total = x + residual
    y = F.layer_norm(total, [WIDTH], w, b)
    x.mul_(2)
    total[0] = 1
    y[1] += total[0]
    return y, total


def added_in_place(x, residual, w, b):
    h = x * 2
    h += residual
    return F.layer_norm(h, [WIDTH], w, b)


def added_to_an_input(x, residual, w, b):
    x += residual
    return F.layer_norm(x, [WIDTH], w, b)


def viewed_after(x, residual, w, b):
    return llama(x.transpose(0, 1), w).transpose(0, 1).view(-1)


def sum_changed_through_a_view(x, residual, w, b):
    total = x + residual
    total[0] = residual[1]
    return F.layer_norm(total, [WIDTH], w, b)


STILL_FUSED = {
    "the sum changed through a view": sum_changed_through_a_view,
    "a residual that broadcasts": lambda x, r, w, b: add_norm(x, r[0], w, b),
    "one tensor twice": lambda x, r, w, b: add_norm(x, x, w, b),
    "a scaled residual": lambda x, r, w, b: F.layer_norm(torch.add(x, r, alpha=2), [WIDTH], w, b),
    "a gain along another axis": lambda x, r, w, b: llama(x, w[:, None]),
    "a gain that broadcasts": lambda x, r, w, b: llama(x, w[:1]),
    "a gain for each row": lambda x, r, w, b: llama(x, r[0]),
    "the bias before the gain": lambda x, r, w, b: (F.layer_norm(x, [WIDTH]) + b) * w,
    "a second gain": lambda x, r, w, b: F.layer_norm(x, [WIDTH], w, b) * b,
    "a transposed input": lambda x, r, w, b: llama(x.transpose(0, 1), w),
    "the plain result returned too": lambda x, r, w, b: (y := F.layer_norm(x, [WIDTH]), y * w),
    "the sum read before": read_before,
    "written afterwards": written_afterwards,
    "added in place": added_in_place,
    "added to an input": added_to_an_input,
    "viewed after": viewed_after,
}


@pytest.mark.parametrize("name", STILL_FUSED)
def test_the_norm_fuses_and_leaves_the_rest(inputs, name):
    check(STILL_FUSED[name], *inputs, norm=1)


def changed_on_the_way(x, residual, w, b):
    total = x + residual
    x[0] = 5
    return F.layer_norm(total, [WIDTH], w, b)


NEAR_MISSES = {
    "several axes": lambda x, r, w, b: F.layer_norm(x, [WIDTH, WIDTH], r[0]),
    "last axis alone": lambda x, r, w, b: llama(x, w, axis=1),
    "the last axis": lambda x, r, w, b: x * torch.rsqrt(x.pow(2).mean(-1) + 0.1),
    "unbiased": lambda x, r, w, b: centered(x) * torch.rsqrt(x.var(-1, keepdim=True) + 0.1),
    "epsilon": lambda x, r, w, b: llama(x, w, eps=-1e-3),
    "changed in place": changed_on_the_way,
    "float64": lambda x, r, w, b: F.layer_norm(x.double(), [WIDTH]),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses(inputs, reason):
    check(NEAR_MISSES[reason], *inputs, skipped=reason)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, r, w, b: r * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
        lambda x, r, w, b: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1),
        lambda x, r, w, b: x * torch.rsqrt((x * r).mean(-1, keepdim=True) + 9),
        lambda x, r, w, b: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.1),
        lambda x, r, w, b: x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
        lambda x, r, w, b: x / (torch.sqrt(x.pow(2).mean(-1, keepdim=True)) + 0.1),
        lambda x, r, w, b: torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 0.1) / x,
        lambda x, r, w, b: x * torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + 0.1),
        lambda x, r, w, b: centered(x) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
    ],
)
def test_other_formulas_are_left_alone(inputs, function):
    check(function, *inputs)


def test_an_fp32_gain_gives_eagers_type(inputs):
    x, _, w, _ = inputs
    assert check(llama, x.bfloat16(), w, norm=1).calls("_norm")[0].meta["val"].dtype == torch.float32


def test_a_dynamic_epsilon_is_guarded(inputs):
    x, _, w, _ = inputs
    compiled = torch.compile(llama, backend="fusedops", dynamic=True)
    for eps in (1e-3, 0.5):
        torch.testing.assert_close(compiled(x, w, eps), llama(x, w, eps))


@pytest.mark.parametrize(("shape", "other"), [((1, 1, 32), ()), ((32,), (5, 32))], ids=["one-row", "many"])
def test_an_input_that_is_a_product_keeps_its_factor(device, shape, other):
    """Gemma scales its embeddings, and a single token's looks like a gain."""

    def norm(a, b):
        x = a * b
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    check(norm, torch.randn(shape, device=device), torch.randn(other, device=device), norm=1)


@pytest.mark.parametrize("norm", [llama, lambda x, w: F.layer_norm(x, [WIDTH], w)], ids=["written-out", "built-in"])
def test_a_result_that_is_rounded_and_widened_again_stays_rounded(inputs, norm):
    x, _, w, _ = inputs
    backend = Rewritten()
    y = torch.compile(lambda x, w: norm(x, w).bfloat16().float(), backend=backend)(x, w)
    assert backend.report.fused["norm"] == 1
    assert torch.equal(y, y.bfloat16().float())
    torch.testing.assert_close(y.bfloat16(), norm(x, w).bfloat16())
