"""Our decoding loop gives what transformers' does."""

import pytest
import torch
import transformers as hf

import fusedops
from fusedops.decoding import loop
from sweep import decoding
from sweep.errors import tensors_in
from sweep.trial import Outcome
from tests.accuracy import assert_accurate
from tests.optimize.harness import EVERYTHING, Streamer, assert_same_generation, cache_of, generator, prompts, twins
from tests.rewrite.models import LAYERS, counts, exact_twin
from tests.tensors import need_attention

pytestmark = pytest.mark.usefixtures("ours")


@pytest.mark.slow_unless("llama|gpt2|mistral|t5|whisper")
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "t5", "whisper", "qwen3", "gemma2", "phi3", "gpt_neox"])
def test_tokens_logits_and_the_cache_are_stocks(device, name, reports):
    """Ten tokens take the windows past full."""
    model, eager = twins(name, device, LAYERS)
    actual, expected = map(cache_of, assert_same_generation(model, eager, prompts(model), eos_token_id=None))
    assert type(actual) is type(expected) and actual.get_seq_length() == expected.get_seq_length()
    torch.testing.assert_close(list(tensors_in(actual)), list(tensors_in(expected)), atol=1e-4, rtol=1e-4)
    *before, _choice, step = (report.fused for report in reports)
    if model.config.is_encoder_decoder:
        assert [fused["attention"] for fused in (*before, step)] == [LAYERS, 2 * LAYERS, 2 * LAYERS]
    else:
        assert before == [step] == [counts(name)]


@pytest.mark.inductor
@pytest.mark.slow_unless("llama")
@pytest.mark.parametrize("name", ["llama", "mistral", "t5", "whisper"])
def test_no_length_or_batch_compiles_again(device, name, reports):
    model, eager = twins(name, device)
    assert_same_generation(model, eager, prompts(model, 4, 4))
    first = len(reports)
    for rows, length, tokens in [(2, 3, 20), (17, 40, 3), (3, 130, 150), (65, 2, 4)]:
        assert_same_generation(model, eager, prompts(model, rows, length), max_new_tokens=tokens)
    assert first == 3 + model.config.is_encoder_decoder
    assert len(reports) == first + (name == "whisper" and device == "cpu")  # torch's convolution changes at 16 rows


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_one_text_costs_each_part_one_more_graph(device, name, reports):
    model, eager = twins(name, device)
    for rows, length in [(1, 5), (3, 9), (1, 30), (2, 2)]:
        assert_same_generation(model, eager, prompts(model, rows, length))
    assert len(reports) == 6
    assert [report.fused for report in reports if any(report.fused.values())] == [counts(name, 1)] * 4


def test_it_stops_where_stock_does(device, ahead):
    """Rows end at different steps, on either of two tokens, and are padded from there."""
    model, eager = twins("llama", device)
    inputs = prompts(model)
    free = eager.generate(**inputs, max_new_tokens=10, eos_token_id=None)[:, 7:]
    lengths = set()
    for steps in [(0, 0, 0), (1, 3, 2), (6, 2, 4), (9, 1, 1), (8, 8, 8)]:
        ends, streamers = [int(row[step]) for row, step in zip(free, steps, strict=True)], (Streamer(), Streamer())
        actual, expected = assert_same_generation(model, eager, inputs, eos_token_id=[*ends, 5000])
        assert cache_of(actual).get_seq_length() == cache_of(expected).get_seq_length()
        for each, streamer in zip((model, eager), streamers, strict=True):
            tokens = each.generate(**inputs, max_new_tokens=10, eos_token_id=ends, streamer=streamer)
            assert torch.equal(tokens, expected.sequences)
        assert streamers[0].events == streamers[1].events
        lengths.add(expected.sequences.shape[1] - 7)
    assert 1 in lengths and len(lengths) > 2
    for tokens in (1, 2, 3):
        assert_same_generation(model, eager, inputs, max_new_tokens=tokens)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_cache_grows_on_the_way(device, name, ahead, monkeypatch):
    """The second call finds the buffers large already, and so grows within them."""
    monkeypatch.setattr(loop, "LEAST_CAPACITY", 4)
    monkeypatch.setattr(loop, "FIRST_ROOM", 1)
    model, eager = twins(name, device)
    for length in (7, 3, 8):
        inputs, settings = prompts(model, length=length), {"eos_token_id": None, "repetition_penalty": 1.3}
        actual, expected = map(cache_of, assert_same_generation(model, eager, inputs, max_new_tokens=30, **settings))
        torch.testing.assert_close(list(tensors_in(actual)), list(tensors_in(expected)), atol=1e-4, rtol=1e-4)


def test_no_step_goes_past_the_last_position(device, ahead):
    model, eager = twins("gpt2", device, n_positions=12)
    assert_same_generation(model, eager, prompts(model), max_new_tokens=6, eos_token_id=None)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"min_new_tokens": 4, "eos_token_id": list(range(3, 90))},
        {"min_length": 10, "eos_token_id": list(range(3, 90))},
        {"suppress_tokens": list(range(50)), "begin_suppress_tokens": [*range(50, 95), 100000]},
        {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(0.5, prompt_ignore_length=5)]},
        {"cache_implementation": "static"},
        {"attention_mask": None},
        {"position_ids": torch.arange(7)[None] * 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.slow_unless("repetition|min_new|suppress|cache")
def test_settings_of_a_greedy_search(device, settings):
    model, eager = twins("llama", device)
    eager.generation_config.disable_compile = True
    settings = {name: x.to(device) if torch.is_tensor(x) else x for name, x in settings.items()}
    inputs = {name: x for name, x in prompts(model).items() if name not in settings}
    actual, expected = map(cache_of, assert_same_generation(model, eager, inputs, **settings))
    assert type(actual) is type(expected) and actual.get_seq_length() == expected.get_seq_length()


def test_a_window_that_only_the_cache_knows(device):
    model, eager = twins("llama", device, sliding_window=9)
    assert_same_generation(model, eager, prompts(model), eos_token_id=None)


def test_a_padded_prompt_for_whispers_decoder(device):
    """It makes its own positions, from this mask."""
    model, eager = twins("whisper", device)
    text = prompts(generator("llama", device), length=5)
    inputs = prompts(model) | {f"decoder_{name}": x for name, x in text.items()}
    settings = {"max_new_tokens": 6, "suppress_tokens": None, "begin_suppress_tokens": None} | EVERYTHING
    actual, expected = (hf.GenerationMixin.generate(each, **inputs, **settings) for each in (model, eager))
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_encoder_that_also_gives_a_mask():
    assert decoding.run("moonshine") == Outcome("moonshine", "right", error=pytest.approx(0, abs=1e-4))


def test_a_returned_cache_is_the_callers(device, refusals):
    model, eager = twins("mistral", device)
    inputs = prompts(model)
    output, _ = assert_same_generation(model, eager, inputs, eos_token_id=None)
    model.generate(**prompts(model), max_new_tokens=10)  # which overwrites our own
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 10), value=1)
    name = next(name for name in output if output[name] is cache_of(output))
    more = model.generate(
        output.sequences, attention_mask=mask, max_new_tokens=4, eos_token_id=None, **{name: output[name]}
    )
    assert torch.equal(more, eager.generate(**inputs, max_new_tokens=14, eos_token_id=None))
    assert refusals.pop() == "a cache was passed in"


def test_what_one_call_leaves_does_not_reach_the_next(device):
    model, eager = twins("llama", device)
    with torch.no_grad():
        model.model.embed_tokens.weight[0] = torch.nan
    assert model.generate(torch.zeros(3, 60, dtype=torch.long, device=device), max_new_tokens=3, **EVERYTHING)
    assert_same_generation(model, eager, prompts(model), suppress_tokens=[0])


@pytest.mark.inductor
@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2", "t5"])
def test_bf16_logits_for_the_same_tokens(device, name):
    """All but one token are banned, so the three models see the same text."""
    eager = generator(name, device, torch.bfloat16)
    inputs, exact = prompts(eager), exact_twin(eager)

    def logits(model):
        output = model.generate(**inputs, max_new_tokens=8, suppress_tokens=list(range(99)), **EVERYTHING)
        return torch.stack(output.logits)

    expected = logits(eager)
    assert_accurate(logits(fusedops.optimize(eager)).bfloat16(), expected.bfloat16(), logits(exact))


@pytest.mark.inductor
@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "repository",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "openai/whisper-tiny", "google/flan-t5-small"],
)
def test_real_weights_give_eagers_greedy_tokens(device, repository, reports):
    need_attention(device, torch.float32)
    config = hf.AutoConfig.from_pretrained(repository)
    if config.model_type == "whisper":
        time = torch.arange(32000) / 16000
        sounds = [(torch.sin(pitch * time**2) * torch.sin(9 * time)).numpy() for pitch in (900, 2500)]
        inputs = hf.AutoFeatureExtractor.from_pretrained(repository)(sounds, sampling_rate=16000, return_tensors="pt")
        head, settings = hf.AutoModelForSpeechSeq2Seq, {"language": "en"}
    else:
        tokenizer = hf.AutoTokenizer.from_pretrained(repository, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs = tokenizer(["The quickest way to", "Paris is"], padding=True, return_tensors="pt")
        head, settings = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM, {}
    model = head.from_pretrained(repository, dtype=torch.float32).to(device)
    settings |= {**inputs.to(device), "min_new_tokens": 12, "max_new_tokens": 24}
    expected = model.generate(**settings)
    assert torch.equal(fusedops.optimize(model).generate(**settings), expected)
    assert reports[-1].fused["attention"] >= config.num_hidden_layers


@pytest.mark.slow_unless("None")
@pytest.mark.parametrize("attention", [None, "fusedops"])
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "gemma4_text"])
def test_attention_with_sinks_or_other_heads(device, name, attention, reports):
    model, eager = twins(name, device, LAYERS)
    model.set_attn_implementation(attention or model.config._attn_implementation)
    assert_same_generation(model, eager, prompts(model), eos_token_id=None)
    assert [report.fused["attention"] for report in reports] == [LAYERS, 0, LAYERS]


@pytest.mark.slow_unless("qwen3_moe")
@pytest.mark.parametrize("experts", ["grouped_mm", "fusedops"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts(device, name, experts, reports):
    model, eager = twins(name, device, LAYERS)
    model.set_experts_implementation(experts)
    assert_same_generation(model, eager, prompts(model), eos_token_id=None)
    assert [report.fused["linear"] for report in reports] == [LAYERS, 0, LAYERS]
