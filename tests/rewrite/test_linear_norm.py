"""A linear joins the add and norm after it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

from tests.rewrite.harness import check
from tests.tensors import random


@pytest.fixture
def inputs(device):
    make = partial(random, device=device, dtype=torch.float32)
    return make(3, 30, 16), make(24, 16, scale=0.3), make(24), make(3, 30, 24)


def norm(total, b):
    return F.layer_norm(total, total.shape[-1:], b * 2, b)


def joins(graph):
    return len(graph.calls("_linear_norm") + graph.calls("_linear_add_norm"))


JOINED = {
    "after the add": lambda x, w, b, r: norm(F.linear(x, w, b) + r, b),
    "with its total": lambda x, w, b, r: (total := r + F.linear(x, w), F.rms_norm(total, [24], b)),
    "addmm": lambda x, w, b, r: norm(r + torch.addmm(b, x.flatten(0, 1), w.T).view(r.shape), b),
    "few rows": lambda x, w, b, r: norm(F.linear(x[0], w, b) + r[0], b),
    "two products": lambda x, w, b, r: norm(F.linear(x, w, b) + (x * 2) @ w.T, b),
    "written afterwards": lambda x, w, b, r: (norm(total := F.linear(x, w, b) + r, b).mul_(2), total.add_(1)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", JOINED)
def test_spellings(inputs, name, dynamic):
    if dynamic:  # as a parameter's are
        torch._dynamo.mark_static(inputs[1])
    assert joins(check(JOINED[name], *inputs, norm=1, dynamic=dynamic)) == 1


def input_changed_on_the_way(x, w, b, r):
    h = F.linear(x, w, b)
    x.zero_()
    return norm(h + r, b)


APART = {
    "the product is read too": lambda x, w, b, r: (h := F.linear(x, w, b), norm(h + r, b)),
    "it is read before its reshape": lambda x, w, b, r: (h := x.flatten(0, 1) @ w.T, norm(h.view(r.shape) + r, b)),
    "it is added to itself": lambda x, w, b, r: norm((h := F.linear(x, w, b)) + h, b),
    "its rows are cut anew": lambda x, w, b, r: norm(r.view(-1, 12) + F.linear(x, w).view(-1, 12), b[:12]),
    "only some outputs": lambda x, w, b, r: norm(r[..., :8] + F.linear(x, w)[..., 8:16], b[:8]),
    "an odd width": lambda x, w, b, r: norm(F.linear(x[..., :15], w[:, :15]) + r, b),
    "a wider residual": lambda x, w, b, r: norm(F.linear(x.bfloat16(), w.bfloat16()) + r, b),
    "its input changes": input_changed_on_the_way,
}


@pytest.mark.parametrize("name", APART)
def test_what_stays_apart(inputs, name):
    assert not joins(check(APART[name], *inputs, norm=1))


def test_an_activation_is_kept(inputs):
    check(lambda x, w, b, r: norm(F.gelu(F.linear(x, w, b)) + r, b), *inputs, norm=1, linear=1)


@pytest.mark.parametrize("setting", ["freezing", "max_autotune", "triton.cudagraphs"])
def test_inductor_keeps_the_product_where_it_may_do_better(inputs, setting):
    with config.patch({setting: True}):
        assert not joins(check(JOINED["after the add"], *inputs, norm=1))
