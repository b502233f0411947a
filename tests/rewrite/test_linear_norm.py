"""A linear joins the add and norm after it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

from tests.rewrite.harness import Rewritten, check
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


def test_a_sliced_term_keeps_its_dynamic_width(inputs):
    _, _, b, r = inputs
    wide = torch.cat([r, r], -1)
    torch._dynamo.mark_dynamic(wide, 2)
    function = lambda r, wide: norm(r + wide[..., :24], b)  # noqa: E731
    torch.testing.assert_close(torch.compile(function, backend=Rewritten())(r, wide), function(r, wide))


@pytest.mark.parametrize("after", [lambda h, b, r: norm(h + r, b), lambda h, b, r: F.gelu(h)], ids=["norm", "gelu"])
def test_inference_mode_inside_the_graph_still_compiles(inputs, after):
    """Each match would take a view of the weight, which torch cannot compile there."""

    @torch.inference_mode()
    def layer(x, w, b, r):
        return after(torch.addmm(b, x, w), b, r)

    def backend(module, examples):
        Rewritten()(module, examples)
        return torch._dynamo.lookup_backend("aot_eager")(module, examples)

    x, w, b, r = inputs
    given = x[0].clone(), w.T.contiguous(), b, r[0].clone()
    torch.testing.assert_close(torch.compile(layer, backend=backend, fullgraph=True)(*given), layer(*given))


def test_a_match_after_inference_mode_may_take_views(inputs):
    def layer(x, w, b, r):
        with torch.inference_mode():
            r = r.sin()
        return norm(x @ w + r, b)

    x, w, b, r = inputs
    assert joins(check(layer, x, w.T.contiguous(), b, r, norm=1)) == 1


def test_a_graph_on_two_streams_is_left_alone(inputs):
    def layer(x, w, b, r):
        with torch.fx.traceback.annotate({"stream": 1}):  # as Dynamo marks the work under `with stream:`
            h = F.linear(x, w, b)
        return norm(h + r, b)

    check(layer, *inputs, skipped="more than one CUDA stream")


def test_an_activation_is_kept(inputs):
    check(lambda x, w, b, r: norm(F.gelu(F.linear(x, w, b)) + r, b), *inputs, norm=1, linear=1)


@pytest.mark.parametrize("setting", ["freezing", "max_autotune", "triton.cudagraphs"])
def test_inductor_keeps_the_product_where_it_may_do_better(inputs, setting):
    with config.patch({setting: True}):
        assert not joins(check(JOINED["after the add"], *inputs, norm=1))
