import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedops.ops.linear.calls import LinearCall
from tests.rewrite.harness import check
from tests.tensors import random


@pytest.fixture
def inputs(device):
    make = partial(random, device=device, dtype=torch.float32)
    return make(16, 16, 16), make(16, 16, scale=0.4), make(16), make(16, 16, scale=0.25)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


ACTIVATIONS = [
    ("relu", F.relu),
    ("relu", partial(F.relu, inplace=True)),
    ("relu2", lambda x: F.relu(x).square()),
    ("relu2", lambda x: F.relu(x) ** 2),
    ("relu2", lambda x: F.relu(x) * F.relu(x)),
    ("gelu", F.gelu),
    ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2)))),
    ("gelu_tanh", partial(F.gelu, approximate="tanh")),
    ("gelu_tanh", tanh_gelu),
    ("gelu_tanh", lambda x: (torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)) + 1) * x / 2),
    ("gelu_sigmoid", lambda x: x * torch.sigmoid(1.702 * x)),
    ("silu", F.silu),
    ("silu", lambda x: torch.sigmoid(x) * x),
]


@pytest.mark.parametrize(("name", "activation"), ACTIVATIONS)
def test_activations(inputs, dtype, name, activation):
    graph = check(lambda x, w, b, _: activation(F.linear(x, w, b)), *(x.to(dtype) for x in inputs), linear=1)
    assert graph.calls("_linear")[0].args[3] == name
    assert not graph.calls("linear") and not graph.calls("mul")


def halves(x, w, b, u, gate):
    parts = F.linear(x, torch.cat([w, u]), torch.cat([b, -b])).chunk(2, -1)
    return F.silu(parts[gate]) * parts[1 - gate]


PRODUCTS = {
    "addmm": lambda x, w, b, u: tanh_gelu(torch.addmm(b, x.view(-1, x.shape[-1]), w).view(x.shape)),
    "matmul and add": lambda x, w, b, u: F.gelu(x @ w + b),
    "transposed weight": lambda x, w, b, u: F.gelu(b + x @ w.T),
    "gated": lambda x, w, b, u: F.silu(F.linear(x, w)) * F.linear(x, u),
    "gated with biases, up first": lambda x, w, b, u: F.linear(x, u, -b) * F.gelu(F.linear(x, w, b)),
    "gated in two layouts": lambda x, w, b, u: F.silu(F.linear(x, w)) * (x @ u),
    "first half gates": partial(halves, gate=0),
    "second half gates": partial(halves, gate=1),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(inputs, name, dynamic):
    graph = check(PRODUCTS[name], *inputs, linear=1, dynamic=dynamic)
    assert not any(graph.calls(op) for op in ("linear", "addmm", "matmul"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b, u: F.silu(F.linear(x, w)) * F.linear(x * 2, u),
        lambda x, w, b, u: F.silu(F.linear(x, w)) * F.linear(x, u[:1]),
        lambda x, w, b, u: F.silu(F.linear(x, w)) * F.linear(x, u).transpose(1, 2),
        lambda x, w, b, u: (up := F.linear(x, u), F.silu(F.linear(x, w)) * up),
        lambda x, w, b, u: (gate := F.silu(F.linear(x, w)), gate * F.linear(x, u)),
        lambda x, w, b, u: F.relu(F.linear(x, w)) ** 3,
        lambda x, w, b, u: (h := F.relu(F.linear(x, w)), h * h),
    ],
)
def test_what_is_not_a_gate_stays_outside(inputs, function):
    call = LinearCall.of(check(function, *inputs, linear=1).calls("_linear")[0])
    assert call.has_only("x", "weight", "activation")


@pytest.mark.parametrize(("alpha", "beta"), [(2, 1), (1, 0.5), (-0.3, 0), (1, 1)])
@pytest.mark.parametrize("added", [lambda b, u: u, lambda b, u: b[:, None], lambda b, u: b * 2 + u[:1].T])
def test_an_addmm_of_any_form(inputs, dtype, alpha, beta, added):
    def layer(x, w, b, u):
        c = added(b, u) if beta else b * torch.nan
        return F.gelu(torch.addmm(c, x[0], w, alpha=alpha, beta=beta))

    graph = check(layer, *(x.to(dtype) for x in inputs), linear=1)
    assert graph.calls("matmul") and not graph.calls("addmm")


def input_changed_on_the_way(x, w, b, u):
    h = F.linear(x, w, b)
    x.zero_()
    return F.gelu(h)


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("read elsewhere", lambda x, w, b, u: (h := F.linear(x, w, b), F.gelu(h))),
        ("read elsewhere", lambda x, w, b, u: F.gelu(h := F.linear(x, w, b)) + h),
        ("none of", lambda x, w, b, u: tanh_gelu(F.linear(x, w, b), cubic=0.0447)),
        ("none of", lambda x, w, b, u: (h := F.linear(x, w, b)) * torch.sigmoid(1.7 * h)),
        ("none of", lambda x, w, b, u: (h := F.linear(x, w, b)) * 0.5 * (1 + torch.erf(h / 1.41421))),
        ("alpha or a beta", lambda x, w, b, u: F.gelu(torch.addmm(b, x[0], w, alpha=2).view(-1))),
        ("its bias", lambda x, w, b, u: F.gelu(torch.addmm(u, x[0], w).view(-1))),
        ("changed in place", input_changed_on_the_way),
        ("another type", lambda x, w, b, u: F.gelu(F.linear(x.bfloat16(), w.bfloat16()).float())),
    ],
)
def test_near_misses(inputs, reason, function):
    check(function, *inputs, skipped=reason)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b, u: torch.tanh(F.linear(x, w, b)),
        lambda x, w, b, u: F.gelu(x @ w + b[:, None]),
        lambda x, w, b, u: F.gelu(F.linear(x, w, b) + b),
        lambda x, w, b, u: F.gelu(x @ x),
        lambda x, w, b, u: F.gelu(F.linear(x, w) * 2),
        lambda x, w, b, u: F.silu((h := F.linear(x, w))[:8]) * h[8:],
    ],
)
def test_other_formulas_are_left_alone(inputs, function):
    check(function, *inputs)


def test_autocast(inputs, device):
    with torch.autocast(device, torch.bfloat16):
        check(PRODUCTS["gated with biases, up first"], *inputs, linear=1)
        check(PRODUCTS["addmm"], *inputs, linear=1)


def test_siblings_with_a_write_between_them_stay_apart(inputs, device):
    def siblings(x, w, b, u):
        q, k = F.linear(x, w, b), F.linear(x, u)
        w[0] = 1
        return F.relu(F.linear(x * 2, u)), q, k, F.linear(x, w), F.linear(x, u[:8], b[:8]), F.linear(x, u * 2)

    def together(x, w, b, u):
        return F.relu(F.linear(x * 2, u)), F.linear(x, w, b).mul_(2), F.linear(x, u)

    x, *rest = (each.to(torch.float32 if device == "cpu" else torch.float16) for each in inputs)
    check(siblings, x[0], *rest, linear=1)
    assert len(check(together, x[0], *rest, linear=1).calls("_sibling_linear")) == 1


@pytest.mark.parametrize(
    ("slow_library", "rows", "width", "taken"),
    [(True, 70, 256, 1), (False, 70, 256, 0), (True, 3, 256, 0), (True, 70, 64, 0)],
)
def test_a_large_plain_product_is_ours_where_the_cpus_library_is_slow(monkeypatch, slow_library, rows, width, taken):
    monkeypatch.setattr("fusedops._native.cpu_takes_long_products", lambda: slow_library)
    make = partial(random, device="cpu", dtype=torch.float32)
    inputs = make(rows, width), make(width, width, scale=0.06), make(width)
    graph = check(lambda x, weight, bias: F.gelu(F.linear(torch.addmm(bias, x, weight), weight)), *inputs, linear=1)
    assert len(graph.calls("_linear")) == 1 + taken
