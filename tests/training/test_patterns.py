"""Small training graphs, where two spellings with one value may have two gradients."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedops.report import FAMILIES
from tests.accuracy import assert_accurate, gradients, widen
from tests.rewrite.harness import Rewritten, wide
from tests.tensors import need_attention, random


@pytest.fixture
def make(device):
    need_attention(device, torch.float32)
    return partial(random, device=device, dtype=torch.float32)


def check(function, *inputs, skipped=None, fullgraph=True, **counts):
    backend = Rewritten()
    actual = gradients(torch.compile(function, backend=backend, fullgraph=fullgraph), *inputs)
    assert backend.report.fused == dict.fromkeys(FAMILIES, 0) | counts, str(backend.report)
    assert skipped in str(backend.report) if skipped else not backend.report.skipped, str(backend.report)
    assert_accurate(actual, gradients(function, *inputs), gradients(function, *widen(inputs)))
    return backend


def factor(x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def frozen_factor(x, gain):
    with torch.no_grad():
        scale = factor(x)
    return x * scale * gain, scale + x


def frozen_norm_of_a_live_sum(x, gain):
    total = x + x.sin()
    with torch.no_grad():
        y = F.layer_norm(total, [32], gain)
    return y * total


def frozen_teacher(x, gain):
    with torch.no_grad():
        teacher = x * factor(x) * gain
    return F.rms_norm(x.sin(), [32], gain, 1e-6) * teacher


def straight_through(x, gain):
    h = x * 3
    with torch.no_grad():
        h.add_(h.cos())
    return F.layer_norm(h, [32], gain)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@torch.compiler.allow_in_graph
def unseen_reversal(x):
    return Reversed.apply(x)


def hooked(x, gain):
    h = x.sin()
    h.register_hook(torch.neg)
    return F.layer_norm(h, [32], gain)


CUTS = {
    "a frozen factor": (frozen_factor, "no_grad block", 0),
    "a frozen norm of a live sum": (frozen_norm_of_a_live_sum, "no_grad block", 0),
    "a frozen teacher": (frozen_teacher, None, 2),
    "straight through": (straight_through, None, 1),
    "a detached factor": (lambda x, gain: x * factor(x).detach() * gain, None, 0),
    "detach_": (lambda x, gain: F.layer_norm((2 * x).detach_(), [32], gain) + x, "in place", 0),
    "data": (lambda x, gain: F.layer_norm(x.sin().data, [32], gain) + x, "cannot be carried over", 0),
    "a Function": (lambda x, gain: F.layer_norm(Reversed.apply(x), [32], gain), None, 1),
    "a Function that Dynamo cannot see": (lambda x, gain: F.layer_norm(unseen_reversal(x), [32], gain), None, 1),
}


@pytest.mark.parametrize("name", CUTS)
def test_a_gradient_is_cut_or_changed_where_eagers_is(make, name):
    function, skipped, norms = CUTS[name]
    check(function, make(40, 32), make(32), skipped=skipped, norm=norms)


def test_a_hook_still_runs(make):
    inputs = make(40, 32), make(32)
    torch.testing.assert_close(
        gradients(torch.compile(hooked, backend=Rewritten()), *inputs), gradients(hooked, *inputs)
    )


def test_what_our_backward_saves_may_be_written_later(device):
    need_attention(device, torch.float16)

    def block(x, gain):
        h = x * 2
        normed = (h.double() if x.dtype == torch.float64 else h.float()).clone()
        normed = (normed * factor(normed)).to(x.dtype) * gain
        h += normed
        out = (h @ normed.mT / 32).softmax(-1) @ normed
        return out.mul_(0.5)

    check(
        block,
        *(random(*shape, device=device, dtype=torch.float16) for shape in [(2, 40, 32), (32,)]),
        norm=1,
        attention=1,
    )


HIDINGS = {
    "filled": lambda scores, mask: scores.masked_fill(~mask, -1e9),
    "added": lambda scores, mask: scores + torch.where(mask, 0, torch.finfo(torch.float32).min),
}


@pytest.mark.parametrize("hiding", HIDINGS)
def test_a_row_with_no_key_has_eagers_gradient(make, device, hiding):
    def attend(q, k, v, real):
        at = torch.arange(150, device=device)
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        return HIDINGS[hiding](q @ k.mT / 4, real & (at <= at[:, None])).softmax(-1) @ v

    real = torch.arange(150, device=device) >= torch.tensor([0, 70], device=device).view(2, 1, 1, 1)
    check(attend, make(2, 4, 150, 16), make(2, 2, 150, 16), make(2, 2, 150, 16), real, attention=1)


def test_a_fused_result_that_another_fused_op_saves_may_be_written(make, monkeypatch):
    def function(x, weight, gain):
        y = F.linear(x, weight)
        z = F.layer_norm(y.clone(), [32], gain)
        y[0].mul_(2)
        return y, z

    monkeypatch.setattr("fusedops.patterns.linear.plain.runs_on_hopper", lambda _: True)
    assert not check(function, make(4, 32), make(32, 32), make(32), norm=1).calls("linear")


def test_a_learned_temperature_and_bias(make):
    def attend(q, k, v, temperature, bias):
        return (q @ k.mT * temperature + bias).softmax(-1) @ v

    check(attend, *make(3, 2, 4, 50, 16), make(4, 1, 1, scale=0.3), make(4, 50, 50), attention=1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_with_a_learned_entry_for_each_channel(make, interleaved):
    def turned(x):
        halves = torch.cat([-x[..., 8:], x[..., :8]], -1)
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) if interleaved else halves

    check(
        lambda q, k, cos, sin: [x * cos + turned(x) * sin for x in (q, k)],
        *make(2, 2, 4, 30, 16),
        *make(2, 30, 16),
        rotary=1,
    )


def test_a_gate_with_biases_from_one_weight(make):
    def block(x, weight, bias):
        gate, up = F.linear(x, weight, bias).chunk(2, -1)
        return F.silu(gate) * up

    check(block, make(90, 32), make(96, 32, scale=0.2), make(96), linear=1)


LOSSES = {
    "shifted": (lambda y, t: F.cross_entropy(wide(y[:, :-1]).reshape(-1, 2100), t[:, 1:].flatten()), None, 1),
    "spelled out": (lambda y, t: F.nll_loss(y.flatten(0, 1).log_softmax(-1), t.flatten(), reduction="none"), None, 1),
    "smoothed": (lambda y, t: F.cross_entropy(y.flatten(0, 1), t.flatten(), label_smoothing=0.1), "smoothing", 0),
    "classes on another axis": (lambda y, t: F.cross_entropy(y.mT, t), None, 0),
    "some classes": (lambda y, t: F.cross_entropy(y.flatten(0, 1)[:, :2050], t.flatten()), None, 0),
    "scaled": (lambda y, t: F.cross_entropy(y.flatten(0, 1) / 2, t.flatten()), None, 1),
    "capped": (lambda y, t: F.cross_entropy(3 * (y.flatten(0, 1) / 3).tanh(), t.flatten()), None, 1),
    "a reciprocal": (lambda y, t: F.cross_entropy(2 / (9 + y.flatten(0, 1)), t.flatten()), None, 0),
}


@pytest.fixture
def head(make, device):
    target = torch.randint(2000, (3, 30), device=device)
    target[1, 10:] = -100
    return make(3, 30, 16), make(2100, 16, scale=0.3), make(2100), target


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_takes_in_the_head_only_where_it_is_the_same(head, name):
    loss, skipped, fused = LOSSES[name]
    check(lambda x, weight, bias, target: loss(F.linear(x, weight, bias), target), *head, skipped=skipped, linear=fused)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_logits_that_are_returned_are_kept(head, reduction):
    def both(x, weight, bias, target):
        logits = F.linear(F.gelu(F.linear(x, weight[:16])), weight, bias)
        return logits, F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction=reduction)

    backend = check(both, *head, linear=1)
    assert "train_cross_entropy" in str(backend.graphs[0]) and not backend.calls("linear_cross_entropy")


def test_kept_logits_are_read_in_their_own_type(head):
    def both(x, weight, bias, target):
        logits = F.linear(F.gelu(F.linear(x, weight[:16])), weight, bias)
        return logits, F.cross_entropy(wide(logits).view(-1, 2100), target.flatten(), reduction="none")

    [graph] = check(both, *(x.half() for x in head[:3]), head[3], linear=1).graphs
    [loss] = [node for node in graph.nodes if "train_cross_entropy" in node.name]
    assert loss.args[0].meta["val"].dtype == torch.float16


def test_a_dropout_that_is_read_elsewhere_is_drawn_once(make):
    def block(x, residual):
        dropped = F.dropout(x, 0.5)
        return dropped, F.layer_norm(dropped + residual, [32]), F.dropout(x, 0.5)

    x, residual, backend = make(40, 32), make(40, 32), Rewritten()
    dropped, y, other = torch.compile(block, backend=backend)(x, residual)
    torch.testing.assert_close(y, F.layer_norm(dropped + residual, [32]))
    assert backend.report.fused["norm"] == 1 and not torch.equal(dropped, other)
    assert math.isclose((dropped == 0).float().mean(), 0.5, abs_tol=0.07)


def test_a_dropout_in_place_is_drawn_once_and_seen_by_later_readers(make):
    def block(x, residual):
        kept = x * 2
        y = F.layer_norm(F.dropout(kept, 0.5, inplace=True) + residual, [32])
        return kept, y, F.layer_norm(F.dropout(torch.ones_like(x) + 0 * x, 0.5, inplace=True) + 0 * residual, [32])

    x, residual, backend = make(40, 32), make(40, 32), Rewritten()
    dropped, y, of_ones = torch.compile(block, backend=backend)(x, residual)
    torch.testing.assert_close(y, F.layer_norm(dropped + residual, [32]))
    assert backend.report.fused["norm"] == 2
    for share in (dropped == 0, of_ones < 0):
        assert math.isclose(share.float().mean(), 0.5, abs_tol=0.07)


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_learned_bias_beside_a_finite_fill(make, device, comes_first):
    """The first two queries have no key. After the fill, the bias has a gradient there, though it has no effect."""
    places = torch.arange(8, device=device)
    hidden, distances = (places < 2) | (places > places[:, None]), (places - places[:, None]).abs()

    def function(q, k, v, table):
        scores, bias = q @ k.mT, F.embedding(distances, table).permute(2, 0, 1)
        scores = (scores + bias).masked_fill(hidden, -1e9) if comes_first else scores.masked_fill(hidden, -1e9) + bias
        return scores.softmax(-1) @ v

    outcome = {"attention": 1} if comes_first else {"skipped": "add it before the fill"}
    check(function, *make(3, 2, 8, 8), make(8, 2), **outcome)


def test_a_finite_fill_beside_another_mask_is_left_alone(make, device):
    def attend(q, k, v, real):
        causal = torch.ones(40, 40, dtype=torch.bool, device=device).tril()
        return (q @ k.mT).masked_fill(~real, -3e38).masked_fill(~causal, -math.inf).softmax(-1) @ v

    check(attend, *make(3, 2, 40, 16), torch.arange(40, device=device) > 9, skipped="would pass a gradient")


def test_a_bias_that_the_graph_then_overwrites_is_left_alone(make):
    def attend(q, k, v, bias):
        y = (q @ k.mT + bias).softmax(-1) @ v
        bias.mul_(3)
        return y

    backend = Rewritten()
    torch.compile(attend, backend=backend)(*make(3, 2, 2, 40, 16).requires_grad_(), make(40, 40))
    assert "an input that is changed in place" in str(backend.report) and not backend.report.fused["attention"]


def test_logits_that_are_all_masked_keep_their_loss(head):
    def both(x, weight, bias, target):
        logits = F.linear(F.gelu(F.linear(x, weight[:16])), weight, bias).flatten(0, 1)
        logits = logits.masked_fill(torch.arange(90, device=x.device)[:, None] < 9, -1e9)
        return logits[9:], F.cross_entropy(logits, target.flatten())

    assert "train_cross_entropy" in str(check(both, *head, linear=1).graphs[0])


def projected(tokens, weight):
    return F.relu(F.linear(tokens, weight))


def attended(tokens, weight):
    q = tokens.unflatten(2, (2, -1)).transpose(1, 2)
    return (q @ q.mT * 0.1).softmax(-1) @ weight.view(1, 2, 16, 8)


@pytest.mark.parametrize(("function", "family"), [(projected, "linear"), (attended, "attention")])
def test_batch_norm_reads_our_gradient_right_with_a_batch_of_one(make, function, family):
    """The reference writes the norm out, since torch's own gradients can mislead its CPU kernel too."""

    def built_in(image, weight):
        return function(F.batch_norm(image, None, None, training=True).flatten(2).mT, weight)

    def written_out(image, weight):
        variance, mean = torch.var_mean(image, (2, 3), correction=0, keepdim=True)
        return function(((image - mean) * (variance + 1e-5).rsqrt()).flatten(2).mT, weight)

    inputs, backend = (make(1, 16, 4, 4), make(16, 16)), Rewritten()
    actual = gradients(torch.compile(built_in, backend=backend), *inputs)
    assert backend.report.fused[family] == 1
    assert_accurate(actual, gradients(written_out, *inputs), gradients(written_out, *widen(inputs)))
