"""Experts in transformers' forms, and whole models that have them."""

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import moe

import fusedops.hf
from fusedops.ops.experts.calls import ExpertsCall
from fusedops.patterns.experts import match, router
from tests.accuracy import assert_accurate, gradients, widen
from tests.rewrite.harness import Rewritten, check
from tests.rewrite.models import LAYERS, assert_matches_eager, batch, build
from tests.tensors import need_experts, random
from tests.training.harness import assert_trains_like_eager, labelled, step

SIZE = 16  # of every axis but the choices
FORMS = {
    "grouped": moe.grouped_mm_experts_forward,
    "batched": moe.batched_mm_experts_forward,
    "registered": fusedops.hf.run_experts,
}
MODELS = {"mixtral": LAYERS, "qwen3_moe": LAYERS, "gpt_oss": LAYERS, "deepseek_v3": LAYERS - 1}


def clamped(h, limit=1.5, up_limit=1.5, slope=1.702):
    gate, up = h[..., ::2].clamp(max=limit), h[..., 1::2].clamp(-up_limit, up_limit)
    return (up + 1) * (gate * torch.sigmoid(gate * slope))


def halves(function):
    return lambda h: function(*h.chunk(2, -1))


KNOWN = {
    "silu": halves(lambda gate, up: F.silu(gate) * up),
    "gelu, up first in the product": halves(lambda gate, up: up * F.gelu(gate, approximate="tanh")),
    "limited": halves(lambda gate, up: F.silu(gate.clamp(max=1.0)) * up.clamp(min=-1.0, max=1.0)),
    "clamped and interleaved": clamped,
    "in fp32": lambda h: clamped(h.to(torch.promote_types(h.dtype, torch.float32))).to(h.dtype),
}
UNKNOWN = {
    "up first in the weight": halves(lambda up, gate: F.silu(gate) * up),
    "clamped after its activation": halves(lambda gate, up: F.silu(gate).clamp(max=1.0) * up.clamp(-1.0, 1.0)),
    "two limits": lambda h: clamped(h, up_limit=1.0),
    "another slope": lambda h: clamped(h, slope=1.7),
    "the gate twice": halves(lambda gate, up: F.silu(gate) * gate),
    "a norm": lambda h: (pairs := h.unflatten(-1, (-1, 2)).sum(-1)) / (1 + pairs.abs().amax(-1, True)),
}


def through(form, gate, biased=True, transposed=False, has_gate=True):
    """transformers' function, on a stand-in for its module. torch has no grouped product in fp64."""

    def run(x, indices, weights, up, down, up_bias, down_bias):
        names = dict.fromkeys(["gate_up_proj", "up_proj"], up) | dict.fromkeys(
            ["gate_up_proj_bias", "up_proj_bias"], up_bias
        )
        flags = {"has_gate": has_gate, "has_bias": biased, "is_transposed": transposed, "has_post_expert_norm": False}
        module = Experts(**names, **flags, down_proj=down, down_proj_bias=down_bias, _apply_gate=gate, act_fn=gate)
        return FORMS["batched" if x.dtype == torch.float64 else form](module, x, indices, weights)

    return run


class Experts:
    num_experts, _is_expert_parallel = SIZE, True

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


@pytest.fixture
def layer(device):
    def make(dtype=torch.float32, parts=2, transposed=False):
        """Some indices lie past the last expert, with the weight of zero that transformers gives them."""
        need_experts(device, dtype)
        shapes = [(SIZE, SIZE), (SIZE, 2), (SIZE, parts * SIZE, SIZE), (SIZE,) * 3, (SIZE, parts * SIZE), (SIZE, SIZE)]
        x, weights, up, down, *biases = (random(*shape, device=device, dtype=dtype, scale=0.5) for shape in shapes)
        indices = torch.randint(SIZE + 1, (SIZE, 2), device=device)
        return x, indices, weights * (indices < SIZE), up.mT.contiguous() if transposed else up, down, *biases

    return make


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [*KNOWN, *UNKNOWN])
def test_gates(layer, form, name):
    counted = name in KNOWN or form != "registered"
    backend = check(through(form, (KNOWN | UNKNOWN)[name]), *layer(), linear=int(counted))
    assert len(backend.calls("_experts")) == (name in KNOWN)
    assert len(backend.calls("_experts_linear")) == 2 * (name in UNKNOWN)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
def test_layouts_and_types_with_dynamic_sizes(layer, form, dtype, transposed):
    inputs = layer(dtype, transposed=transposed)
    for x in inputs[:3]:
        torch._dynamo.mark_dynamic(x, 0)
    backend = check(through(form, KNOWN["in fp32"], transposed, transposed), *inputs, linear=1, dynamic=None)
    [call] = map(ExpertsCall.of, backend.calls("_experts"))
    assert (call.activation, call.interleaved, call.limit, call.up_offset) == ("gelu_sigmoid", True, 1.5, 1.0)


@pytest.mark.parametrize("form", ["grouped", "batched"])
@pytest.mark.parametrize(("activation", "whole"), [(F.gelu, 1), (lambda h: F.relu(h).square(), 1), (torch.tanh, 0)])
def test_no_gate(layer, form, activation, whole):
    assert len(check(through(form, activation, has_gate=False), *layer(parts=1), linear=1).calls("_experts")) == whole


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(("few", "reason"), [(SIZE, None), (SIZE - 1, "torch's grouped products are the faster")])
def test_a_slower_card_leaves_many_tokens_to_torch(monkeypatch, layer, few, reason):
    monkeypatch.setattr(match, "_is_slower", lambda *_: True)
    monkeypatch.setattr(match, "FEW_TOKENS", few)
    check(through("grouped", KNOWN["silu"]), *layer(), skipped=reason, linear=int(not reason))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["silu", "up first in the weight"])
def test_gradients(layer, form, name):
    function, inputs, backend = through(form, (KNOWN | UNKNOWN)[name]), layer(), Rewritten()
    inputs[1].clamp_(max=SIZE - 1)
    with torch.enable_grad():
        actual = gradients(torch.compile(function, backend=backend, fullgraph=True), *inputs)
        plain = through("batched", (KNOWN | UNKNOWN)[name])
        assert_accurate(actual, gradients(plain, *inputs), gradients(plain, *widen(inputs)))
    assert backend.report.fused["linear"] == (name == "silu" or form != "registered")


def sorted_by_hand(x, indices, weights, up, down, tokens=lambda order: order // 2, last=SIZE - 1, gate=KNOWN["silu"]):
    ids, order = indices.clamp(max=SIZE - 1).flatten().sort(stable=True)
    ends = torch.histc(ids.float(), SIZE, 0, last).cumsum(0, dtype=torch.int32)
    product = torch.ops.transformers.grouped_mm_fallback
    rows = product(gate(product(x[tokens(order)], up.mT, ends)), down.mT, ends)
    return (rows[order.argsort()] * weights.flatten()[:, None]).view(SIZE, 2, -1).sum(1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"tokens": lambda order: order % SIZE}, "not arranged as experts"),
        ({"last": 2 * SIZE}, "not arranged as experts"),
        ({"gate": halves(lambda gate, up: gate.softmax(0) * up)}, "mixes the rows"),
    ],
)
def test_what_only_looks_like_experts(layer, change, reason):
    check(lambda *inputs: sorted_by_hand(*inputs, **change), *layer()[:5], skipped=reason, linear=int(not reason))


ROUTERS = {
    "softmax first": lambda s: s.softmax(-1).topk(2),
    "divided": lambda s: ((top := s.softmax(-1).topk(2))[0] / top[0].sum(-1, keepdim=True), top[1]),
    "divided by another sum": lambda s: ((top := s.softmax(-1).topk(2))[0] / top[0].sum(0, keepdim=True), top[1]),
    "softmax after": lambda s: ((top := s.topk(2))[0].softmax(1), top[1]),
    "softmax over the tokens": lambda s: s.softmax(0).topk(2),
    "indices alone": lambda s: (s.sigmoid().gather(1, indices := s.topk(2, sorted=False)[1]), indices),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_routers(monkeypatch, layer, device, name):
    def run(x, _indices, _weights, *layers):
        weights, indices = ROUTERS[name](x * 3)
        return through("batched", KNOWN["silu"])(x, indices, weights, *layers)

    monkeypatch.setattr(router, "is_worth_it", lambda _: True)
    backend = check(run, *layer(), linear=1)
    assert len(backend.calls("_experts_choose")) == 1 and not backend.calls("topk") and not backend.calls("clamp")


@pytest.mark.slow_unless("grouped_mm-dtype1|qwen3_moe.*dtype0")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", ["grouped_mm", "batched_mm", "fusedops"])
@pytest.mark.parametrize("name", MODELS)
def test_models(device, name, form, dtype):
    need_experts(device, dtype)
    model, given, backend = build(name, device, dtype, experts_implementation=form), batch(device), Rewritten()
    output = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)(**given)
    assert len(backend.calls("_experts")) == MODELS[name], str(backend.report)
    model.set_experts_implementation("eager")
    assert_matches_eager(output, model, given)


@pytest.mark.slow_unless("qwen3_moe|deepseek_v3")
@pytest.mark.parametrize("name", MODELS)
def test_padding_never_reaches_an_expert(device, name):
    need_experts(device, torch.float32)
    model, given, backend = build(name, device), batch(device) | {"use_cache": False}, Rewritten(skip_padding=True)
    real = torch.arange(37, device=device) < torch.tensor([[37], [5], [20], [1]], device=device)
    given["attention_mask"] = real.long()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(**given)[0][real], model(**given)[0][real], atol=1e-4, rtol=1e-4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        compiled(**given)
    rows = [event.input_shapes[0][0] for event in profile.events() if event.name == "fusedops::_experts"]
    assert rows == [real.sum()] * MODELS[name], str(backend.report)


@pytest.mark.slow_unless("qwen3_moe")
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_training_with_a_balancing_loss(device, name, balanced, skip_padding):
    need_experts(device, torch.float32)
    model, given = labelled(name, device, sizes={"router_aux_loss_coef": 1.0, "output_router_logits": balanced})
    backend = Rewritten(skip_padding=skip_padding)
    with torch.enable_grad():
        actual = step(torch.compile(model, backend=backend), model, given)
        model.set_experts_implementation("eager")
        assert_trains_like_eager(actual, model, given)
    assert backend.report.fused["linear"] >= LAYERS and (balanced or bool(backend.report.packed) == skip_padding)


@pytest.mark.slow_unless("qwen3_moe")
@pytest.mark.parametrize("name", MODELS)
def test_the_one_line(device, name):
    need_experts(device, torch.bfloat16)
    model, given = build(name, device, torch.bfloat16), batch(device)
    assert_matches_eager(torch.compile(model, backend="fusedops", fullgraph=True)(**given), model, given)
