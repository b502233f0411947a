"""LoRA layers: their spellings, what only looks like one, and peft's models."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.ops.call import DECLARED, Call
from fusedops.ops.gradient import differentiable_call
from fusedops.patterns.graph.nodes import is_ours
from fusedops.patterns.linear import plain, with_rotary
from tests.accuracy import assert_accurate, gradients, widen
from tests.rewrite.harness import Rewritten, check
from tests.rewrite.models import LAYERS, assert_matches_eager, build, exact_twin, inputs_for
from tests.rewrite.test_generate import compiled_by, generate, prompts, step_logits
from tests.tensors import need_attention, random
from tests.training.harness import assert_trains_like_eager, labelled, step

WIDTH = 16  # of every axis, so that no shape can tell a wrong match


def our_calls(backend):
    for node in (node for graph in backend.graphs for node in graph.nodes):
        if node.target is differentiable_call:
            yield DECLARED[getattr(torch.ops.fusedops, node.args[0]).default].bind(*node.args[1:])
        elif is_ours(node):
            yield Call.of(node)


def adapters_in(backend):
    return sum(len(call.adapters()) for call in our_calls(backend) if hasattr(call, "adapters"))


def operands(device, dtype=torch.float32):
    shapes = [(WIDTH,) * 3, *[(WIDTH, WIDTH)] * 3, (WIDTH,)]
    return [random(*shape, device=device, dtype=dtype, scale=0.3) for shape in shapes]


def in_place(x, weight, a, b, bias):
    y = F.linear(x, weight, bias)
    y += (x @ a.T @ b.T) * 0.5
    return y


def as_gpt2(x, weight, a, b, bias):
    return torch.addmm(bias, x.view(-1, WIDTH), weight).view(x.shape) + F.linear(F.linear(x, a), b)


SPELLINGS = {
    "peft": lambda x, w, a, b, bias: F.linear(x, w, bias) + F.linear(F.linear(x, a), b) * 2.0,
    "loralib": in_place,
    "Conv1D": as_gpt2,
    "update first": lambda x, w, a, b, bias: 3 * F.linear(F.linear(x, a) / 4, b) + (x @ w + bias),
    "alpha": lambda x, w, a, b, bias: torch.add(F.linear(x, w, bias), x @ a @ b, alpha=-0.3),
    "a tensor as the scale": lambda x, w, a, b, bias: F.linear(x, w) + F.linear(F.linear(x, a), b) * bias.sum(),
    "switched off": lambda x, w, a, b, bias: F.linear(x, w, bias) + F.linear(F.linear(x, a), b) * 0,
}


def read_elsewhere(x, weight, a, b, _):
    low = F.linear(x, a)
    return (F.linear(x, weight) + F.linear(low, b)) * low


def changed_between(x, weight, a, b, _):
    x = x.sin()
    y = F.linear(x, weight)
    return y + F.linear(F.linear(x.detach().mul_(2), a), b)


def frozen_input(x, weight, a, b, _):
    with torch.no_grad():
        frozen = x.clone()
    return F.linear(frozen, weight) + F.linear(F.linear(x, a), b)


NOT_ADAPTERS = {
    "another input": lambda x, w, a, b, bias: F.linear(x, w) + F.linear(F.linear(x.transpose(0, 1), a), b),
    "a scale for each channel": lambda x, w, a, b, bias: F.linear(x, w) + F.linear(F.linear(x, a), b) * bias,
    "a bias": lambda x, w, a, b, bias: F.linear(x, w) + F.linear(F.linear(x, a, bias), b),
    "a bottleneck": lambda x, w, a, b, bias: F.linear(x, w) + F.linear(F.linear(x, a).sin(), b),
    "a scaled base": lambda x, w, a, b, bias: torch.add(F.linear(F.linear(x, a), b), F.linear(x, w), alpha=2),
    "a quotient": lambda x, w, a, b, bias: (
        F.linear(x, w) + torch.div(bias[0].detach(), F.linear(F.linear(x, a), b).exp())
    ),
    "a detached input": lambda x, w, a, b, bias: F.linear(x, w) + F.linear(F.linear(x.detach(), a), b),
    "a frozen input": frozen_input,
    "read elsewhere": read_elsewhere,
}


def with_a_norm(layer):
    """Something must count as fused, or the graph stays as it is."""
    return lambda *inputs: F.rms_norm(layer(*inputs), [WIDTH], eps=1.0)


@pytest.mark.parametrize("name", SPELLINGS | NOT_ADAPTERS)
def test_spellings_and_look_alikes(device, name):
    function, inputs = with_a_norm((SPELLINGS | NOT_ADAPTERS)[name]), operands(device)
    backend = Rewritten()
    with torch.enable_grad():
        actual = gradients(torch.compile(function, backend=backend, fullgraph=True), *inputs)
        assert_accurate(actual, gradients(function, *inputs), gradients(function, *widen(inputs)))
    assert adapters_in(backend) == (name in SPELLINGS)
    if name not in ("a detached input", "a frozen input"):
        assert adapters_in(check(function, *inputs, norm=1)) == (name in SPELLINGS)


def test_an_input_that_changes_in_between(device):
    assert adapters_in(check(with_a_norm(changed_between), *operands(device), norm=1)) == 0


def test_a_scale_that_changes_causes_no_recompile(device):
    def layer(scale, x, weight, a, b, _):
        return F.relu(F.linear(x, weight) + F.linear(F.linear(x, a), b) * scale)

    backend, inputs = Rewritten(), operands(device)
    compiled = torch.compile(layer, backend=backend, dynamic=True, fullgraph=True)
    for scale in (0.5, 2.0, 3.0):
        assert_accurate(compiled(scale, *inputs), layer(scale, *inputs), layer(scale, *widen(inputs)))
    assert len(backend.graphs) == adapters_in(backend) == 1


@torch.enable_grad()
def test_a_gate_and_its_up_from_one_layer_share_their_dropout(device):
    """With identities for a and b, each result is the square of one dropped input."""

    def layer(x, weight, a, b):
        gate, up = (F.linear(x, weight) + F.linear(F.linear(F.dropout(x, 0.5), a), b)).chunk(2, -1)
        return F.relu(gate) * up

    x, eye, backend = torch.ones(500, 8, device=device, requires_grad=True), torch.eye(8, device=device), Rewritten()
    y = torch.compile(layer, backend=backend, fullgraph=True)(x, eye.new_zeros(16, 8), eye, eye.repeat(2, 1))
    assert adapters_in(backend) == 2 and set(y.unique().tolist()) == {0, 4} and 0.45 < (y > 0).float().mean() < 0.55
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.fixture
def as_on_hopper(device, monkeypatch):
    need_attention(device, torch.bfloat16)
    monkeypatch.setattr(with_rotary, "runs_on_hopper", lambda _: True)
    monkeypatch.setattr(plain, "_runs_on_our_products", lambda _: True)


def with_lora(model, **options):
    config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)
    return peft.get_peft_model(model, config).train(model.training)


@pytest.mark.slow_unless("llama-all")
@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        pytest.param("llama", {}, 7, id="llama-all"),
        ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 3, "use_rslora": True}, 3),
        ("llama", {"use_dora": True}, 0),
        ("llama", {"lora_bias": True, "target_modules": ["o_proj"]}, 0),
        ("phi3", {}, 5),
        ("gpt2", {"fan_in_fan_out": True}, 4),
    ],
)
def test_a_model_with_unmerged_adapters(as_on_hopper, device, name, options, count):
    sizes = {"head_dim": 64} if name == "llama" else {}
    model = with_lora(build(name, device, torch.bfloat16, auto=hf.AutoModelForCausalLM, sizes=sizes), **options)
    inputs, backend = inputs_for(model), Rewritten()
    assert_matches_eager(torch.compile(model, backend=backend)(**inputs), model, inputs)
    assert adapters_in(backend) == count * LAYERS
    if name == "llama" and count:
        assert backend.report.fused["linear"] == len(backend.calls("_linear_rotary")) == LAYERS


def test_decoding(as_on_hopper, device, monkeypatch):
    monkeypatch.setattr(plain, "folds_norms", lambda _: True)
    monkeypatch.setitem(plain.FEW_ROWS, "cpu", range(1, 17))
    model = with_lora(build("llama", device, torch.bfloat16, auto=hf.AutoModelForCausalLM, sizes={"head_dim": 64}))
    inputs, backend = prompts(device), Rewritten()
    given = generate(model, inputs, 3), inputs["attention_mask"]
    actual = step_logits(model, *given, **compiled_by(backend, mode="default"))
    assert_accurate(actual, step_logits(model, *given), step_logits(exact_twin(model), *given).float())
    assert adapters_in(backend) == 7 * LAYERS and len(backend.calls("_linear_cache_rotary")) == LAYERS


@pytest.mark.slow_unless("True-True")
@pytest.mark.parametrize(("autocast", "packs"), [(True, True), (False, False), (True, False)])
@torch.enable_grad()
def test_training(as_on_hopper, device, autocast, packs):
    model, inputs = labelled("llama", device, torch.bfloat16, sizes={"head_dim": 64})
    model, backend, autocast = with_lora(model), Rewritten(skip_padding=packs), torch.bfloat16 if autocast else None
    twin = copy.deepcopy(model)
    actual = step(torch.compile(lambda **batch: twin(**batch).loss, backend=backend), twin, inputs, autocast)
    assert_trains_like_eager(actual, model, inputs, autocast)
    assert adapters_in(backend) == 7 * LAYERS and backend.report.packed == packs * LAYERS
    assert [call.op_name for call in our_calls(backend)].count("_linear_rotary") == LAYERS


def test_an_exported_program(device):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return F.relu(SPELLINGS["peft"](*inputs))

    inputs = tuple(operands(device))
    program = fusedops.rewrite(torch.export.export(Layer(), inputs))
    assert [len(Call.of(node).adapters()) for node in program.graph.nodes if is_ours(node)] == [1]
    assert_accurate(program.module()(*inputs), Layer()(*inputs), Layer()(*widen(inputs)))


@pytest.mark.slow
@torch.enable_grad()
def test_a_checkpoint_draws_an_adapters_dropout_again(device, reports):
    def layer(x, weight, a, b):
        return F.relu(F.linear(x, weight) + F.linear(F.linear(F.dropout(x, 0.5), a), b))

    x, a, b = (each.to(device).requires_grad_() for each in (torch.ones(500, 8), torch.eye(8), torch.eye(8)))
    y = torch.compile(partial(checkpoint, layer, use_reentrant=False), backend="fusedops")(x, a.detach() * 0, a, b)
    assert set(y.unique().tolist()) == {0, 2} and reports[0].fused["linear"] == 1
    both = (y > 0).float().T @ y
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (x, a, b)), (y, both, both))
