"""What is kept from one `generate()` to the next never goes stale, and has a bound."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import fusedops
from fusedops.decoding import decoder, replay
from fusedops.part import Part
from tests.optimize.harness import Streamer, assert_same_generation, generator, prompts, twins


@pytest.fixture
def recordings(device, monkeypatch):
    """Each one that is made. On a CPU it is the step itself, which like a CUDA graph stays on its first memory."""
    made, capture = [], replay.Recordings._capture

    class Graph:
        def __init__(self, step):
            self.replay = step

    if device == "cpu":
        monkeypatch.setattr(replay.Recordings, "can_hold", lambda _, call: not call.may_wait)
        capture = lambda _, step: Graph(step)  # noqa: E731
    monkeypatch.setattr(replay.Recordings, "_capture", lambda *args: made.append(None) or capture(*args))
    return made


def workspaces(model):
    return list(Part.of(model).decoder._idle.values())


def test_a_recording_serves_every_request_of_its_size(device, recordings, ours):
    model, eager = twins("llama", device)
    for rows, length, made in [(4, 7, 1), (4, 30, 1), (2, 9, 2), (4, 5, 2), (2, 50, 2)]:
        assert_same_generation(model, eager, prompts(model, rows, length), eos_token_id=None)
        assert len(recordings) == made


def test_recordings_and_memory_are_bounded(device, recordings, monkeypatch, ours):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 2)
    model, eager = twins("llama", device)
    for rows in (5, 4, 3, 2, 5):
        assert_same_generation(model, eager, prompts(model, rows), eos_token_id=None)
    [space] = workspaces(model)
    assert len(space.recordings) == 2
    monkeypatch.setattr(decoder, "MOST_KEPT_BYTES", space.bytes)
    assert_same_generation(model, eager, prompts(model, 6))
    assert not workspaces(model)


def scale_in_place(layer):
    layer.mlp.down_proj.weight.data.mul_(3)


def replace_data(layer):
    layer.mlp.down_proj.weight.data = -layer.mlp.down_proj.weight.data


def replace_parameter(layer):
    layer.mlp.down_proj.weight = torch.nn.Parameter(layer.mlp.down_proj.weight.flip(0))


def replace_module(layer):
    layer.mlp.act_fn = torch.nn.ReLU()


def change_a_setting(layer):
    layer.self_attn.scaling = 1.0


def replace_forward(layer):
    layer.mlp.forward = torch.sin


@pytest.mark.slow_unless("data|module")
@pytest.mark.parametrize(
    "change", [scale_in_place, replace_data, replace_parameter, replace_module, change_a_setting, replace_forward]
)
def test_a_changed_model_is_noticed(device, change, recordings, ours):
    model, eager = twins("llama", device)
    inputs = prompts(model) | {"eos_token_id": None}
    before, _ = assert_same_generation(model, eager, inputs)
    for each in (model, eager):
        change(each.model.layers[0])
    after, _ = assert_same_generation(model, eager, inputs)
    assert recordings and not torch.equal(before.sequences, after.sequences)


def test_a_new_hook_runs_at_every_step(device, recordings, refusals):
    model, eager = twins("llama", device)
    inputs = prompts(model)
    assert_same_generation(model, eager, inputs)
    hooks = [each.model.layers[0].mlp.register_forward_hook(lambda _, args, y: -y) for each in (model, eager)]
    assert_same_generation(model, eager, inputs)
    for hook in hooks:
        hook.remove()
    with torch.no_grad():
        model(**inputs, output_hidden_states=True)  # which leaves hooks of transformers' own
    assert_same_generation(model, eager, inputs)
    assert refusals == ["a module has a hook"]


def test_pefts_adapters_switch_and_merge(device, recordings, ours):
    config = peft.LoraConfig(
        r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    eager = peft.get_peft_model(generator("llama", device, num_hidden_layers=1), config).eval()
    eager.add_adapter("other", config)
    model = fusedops.optimize(copy.deepcopy(eager.to(device).eval()))
    inputs = prompts(model) | {"eos_token_id": None}

    def tokens():
        return assert_same_generation(model, eager, inputs)[0].sequences.tolist()

    default = tokens()
    with model.disable_adapter(), eager.disable_adapter():
        plain = tokens()
    assert tokens() == default != plain
    model.set_adapter("other"), eager.set_adapter("other")
    other = tokens()
    model.merge_adapter(), eager.merge_adapter()
    assert tokens() == other not in (default, plain)
    model, eager = model.merge_and_unload(), eager.merge_and_unload()
    assert tokens() == other and recordings


@pytest.mark.parametrize("start", [0, 0.0], ids=["int", "float"])
def test_a_model_that_counts_in_python_is_never_replayed(device, start, recordings, ours):
    """Dynamo passes a float that changes as a new tensor."""

    class Fading(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = start

        def forward(self, x):
            self.calls += 1
            return x / self.calls

    model, eager = twins("llama", device)
    model.model.norm, eager.model.norm = Fading(), Fading()
    assert_same_generation(model, eager, prompts(model), max_new_tokens=7, eos_token_id=None)
    assert model.model.norm.calls == 7 and not recordings


def test_a_step_with_a_graph_break_is_never_replayed(device, recordings, ours):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, eager = twins("llama", device, rope_parameters=rope, max_position_embeddings=11)
    assert_same_generation(model, eager, prompts(model), max_new_tokens=7, eos_token_id=None)
    assert not recordings


def test_inference_mode_comes_and_goes(device, recordings, ours):
    model, eager = twins("llama", device)
    for is_on in (True, False, True):
        with torch.inference_mode(is_on):
            assert_same_generation(model, eager, prompts(model))


@pytest.mark.inductor
@pytest.mark.slow
def test_threads_that_call_at_once(device, recordings, ours):
    """They meet in the first compile, and then at every token."""
    model, eager = twins("llama", device)
    requests = [prompts(model, length=length) | {"max_new_tokens": 12, "eos_token_id": None} for length in (7, 7, 20)]
    meeting = threading.Barrier(len(requests), timeout=600)

    def generate(request):
        return model.generate(**request, streamer=Streamer(lambda _: meeting.wait())).tolist()

    expected = [eager.generate(**request).tolist() for request in requests]
    with ThreadPoolExecutor(len(requests)) as pool:
        for _ in range(2):
            assert list(pool.map(generate, requests)) == expected


def test_an_interrupt_leaves_the_model_usable(device, recordings, ours):
    def interrupt(count):
        if count == 6:
            raise KeyboardInterrupt

    model, eager = twins("llama", device)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**prompts(model), max_new_tokens=10, eos_token_id=None, streamer=Streamer(interrupt))
    assert_same_generation(model, eager, prompts(model))


def test_the_cache_goes_when_the_model_moves(device, ours):
    model, _ = twins("llama", device)
    model.generate(**prompts(model), max_new_tokens=5)
    assert workspaces(model)
    model.double()
    gc.collect()
    assert not workspaces(model)


@pytest.mark.inductor
@pytest.mark.slow
def test_a_model_that_is_dropped_is_freed(device, ours):
    model = fusedops.optimize(generator("llama", device, num_hidden_layers=1))
    model.generate(**prompts(model), max_new_tokens=5)
    held = [weakref.ref(each) for each in (model, model.lm_head.weight, *workspaces(model))]
    del model
    gc.collect()
    assert [each() for each in held] == [None] * 3
