"""What our loop does not take runs transformers' own, on the fused forward."""

import copy
from types import MethodType

import pytest
import torch
import transformers as hf

import fusedops
from tests.optimize.harness import assert_same_generation, generator, prompts, twins
from tests.rewrite.models import counts


class Colder(hf.TemperatureLogitsWarper):
    def __call__(self, input_ids, scores):
        return -scores


class AtNine(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] == 9, device=input_ids.device)


def from_the_future():
    warper = hf.TemperatureLogitsWarper(2.0)
    warper.schedule = "linear"
    return warper


OTHERS = {
    "newer": ({"logits_processor": [from_the_future()]}, "it does not know every setting of TemperatureLogitsWarper"),
    "beams": ({"num_beams": 3}, None),
    "processor": ({"logits_processor": [Colder(2.0)]}, "it has no rule for this Colder"),
    "criterion": ({"stopping_criteria": [AtNine()]}, "it has no rule for AtNine"),
    "ngrams": ({"no_repeat_ngram_size": 2}, "it has no rule for this NoRepeatNGramLogitsProcessor"),
    "no-cache": ({"use_cache": False}, "there is no cache"),
    "hidden-states": ({"output_hidden_states": True}, "output_hidden_states is set"),
    "static": ({"cache_implementation": "static", "disable_compile": True}, "disable_compile is set"),
}


@pytest.mark.slow_unless("beams|processor|criterion")
@pytest.mark.parametrize("name", OTHERS)
def test_the_result_is_stocks(device, name, reports, refusals):
    eager, (settings, reason) = generator("llama", device, num_hidden_layers=1), OTHERS[name]
    eager(**prompts(eager), output_hidden_states=True)  # transformers adds its hooks once, with a graph break
    model = fusedops.optimize(copy.deepcopy(eager))
    for length in (7, 4):
        assert_same_generation(model, eager, prompts(model, length=length), **settings)
    assert refusals == ([reason] * 2 if reason else [])
    # On a GPU Inductor runs here. It leaves the prompt's keys token by token, so the first step has a graph of its own.
    assert 1 <= len(reports) <= (3 if device == "cuda" else 2)
    assert all(report.fused == counts("llama", 1) for report in reports)


def test_assisted_decoding(device, reports):
    model, eager = twins("llama", device)
    inputs = prompts(model, rows=1) | {"max_new_tokens": 8}
    helper = generator("llama", device, num_hidden_layers=1)
    assert torch.equal(model.generate(**inputs, assistant_model=helper), eager.generate(**inputs))
    assert reports and all(report.fused == counts("llama", 1) for report in reports)


def test_a_prompt_of_embeddings(device, refusals):
    model, eager = twins("llama", device)
    assert_same_generation(model, eager, {"inputs_embeds": torch.randn(2, 5, 64, device=device)})
    assert refusals == ["the prompt is not a batch of tokens"]


class Looped(hf.LlamaModel):
    """It runs its one layer twice, and gives the second pass a layer of the cache that the config does not name."""

    def forward(self, **arguments):
        cache = arguments["cache" if "cache" in arguments else "past_key_values"]
        if len(cache.layers) == 1:
            cache.layers.append(hf.DynamicLayer())
        once = super().forward(**arguments)[0]
        cache.layers.reverse()
        output = super().forward(**arguments | {"input_ids": None, "inputs_embeds": once})
        cache.layers.reverse()
        return output


def test_a_model_that_adds_layers_to_its_cache(device, refusals):
    eager = generator("llama", device, num_hidden_layers=1)
    eager.model.__class__ = Looped
    assert_same_generation(fusedops.optimize(copy.deepcopy(eager)), eager, prompts(eager), max_new_tokens=3)
    assert refusals == ["the model changes the layers of its cache"]


def test_a_model_that_drops_its_cache_on_the_way(device, refusals):
    """Phi-3 does that where its rotary tables change."""
    model, eager = twins("phi3", device, original_max_position_embeddings=14)
    assert_same_generation(model, eager, prompts(model), max_new_tokens=5, eos_token_id=None)
    assert not refusals
    assert model.generate(**prompts(model), max_new_tokens=10, eos_token_id=None).shape == (3, 17)
    assert refusals == ["the model's inputs depend on its cache"]


def test_other_models_keep_transformers_loop(device, reports):
    model, eager = twins("llama", device)
    for each in (eager, fusedops.restore(model)):
        each.generate(**prompts(eager), max_new_tokens=3)
    assert not reports


def test_a_model_that_reads_its_cache_to_prepare_a_step(device, refusals):
    def prepare(self, input_ids, **arguments):
        cache = arguments.get("cache", arguments.get("past_key_values"))
        assert cache.layers[1] is not None
        return hf.GenerationMixin.prepare_inputs_for_generation(self, input_ids, **arguments)

    model, eager = twins("llama", device, layers=2)
    model.prepare_inputs_for_generation = MethodType(prepare, model)
    assert torch.equal(
        *(each.generate(torch.full((2, 3), 7, device=device), max_new_tokens=2) for each in (model, eager))
    )
    assert len(refusals) == 1 and "IndexError" in refusals[0]
