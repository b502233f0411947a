"""`experts_implementation="fusedops"` with no compile, beside each model's eager loop."""

import copy

import pytest
import torch

import fusedops.hf  # noqa: F401
from tests.rewrite.models import assert_matches_eager, batch, build
from tests.tensors import need_experts
from tests.training.harness import assert_trains_like_eager, labelled, step


def ours_beside(eager):
    model = copy.deepcopy(eager)
    model.set_experts_implementation("fusedops")
    return model


def ops_in(model, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**inputs)
    return {event.name.removeprefix("fusedops::") for event in profile.events() if event.name.startswith("fusedops::")}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"])
@torch.no_grad()
def test_models(device, name, dtype):
    need_experts(device, dtype)
    eager, inputs = build(name, device, dtype, experts_implementation="eager"), batch(device)
    model = ours_beside(eager)
    assert_matches_eager(model(**inputs), eager, inputs)
    assert ops_in(model, inputs) == {"experts"}


@torch.no_grad()
def test_a_gate_that_changes_is_read_again(device):
    need_experts(device, torch.float32)
    eager, inputs = build("gpt_oss", device, experts_implementation="eager"), batch(device, padded=False)
    model = ours_beside(eager)
    model(**inputs)
    for setting, value, ops in [("limit", 0.3, {"experts"}), ("alpha", 0.9, {"_experts_linear", "_experts_sum"})]:
        for layer in [*model.layers, *eager.layers]:
            setattr(layer.mlp.experts, setting, value)
        assert_matches_eager(model(**inputs), eager, inputs)
        assert ops_in(model, inputs) == ops


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_training(device, activation):
    need_experts(device, torch.float32)
    eager, inputs = labelled("qwen3_moe", device, experts_implementation="eager", sizes={"hidden_act": activation})
    model = ours_beside(eager)
    assert_trains_like_eager(step(model, model, inputs), eager, inputs)
