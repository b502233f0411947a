"""Our rules keep the tokens that transformers' do, and draw among them with the same probabilities."""

import pytest
import torch
import transformers as hf

from fusedops.decoding.choice import best_tokens
from fusedops.decoding.rules import draw
from fusedops.hf.search import read_search
from tests.optimize.harness import EVERYTHING, prompts, twins

pytestmark = pytest.mark.usefixtures("ours")

WARPERS = {
    "k": [hf.TopKLogitsWarper(40)],
    "k1": [hf.TopKLogitsWarper(1)],
    "k-all": [hf.TopKLogitsWarper(10**6)],
    "p": [hf.TopPLogitsWarper(0.9)],
    "p-small": [hf.TopPLogitsWarper(0.05)],
    "p0": [hf.TopPLogitsWarper(0.0)],
    "min-p": [hf.MinPLogitsWarper(0.02)],
    "k-p": [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(50), hf.TopPLogitsWarper(0.8)],
    "k-p-wide": [hf.TopKLogitsWarper(3), hf.TopPLogitsWarper(0.97)],
    "p-k-min": [hf.TopPLogitsWarper(0.95), hf.TopKLogitsWarper(20), hf.MinPLogitsWarper(0.11)],
}


def apply(rules, scores):
    for rule in rules:
        scores = rule(scores, None)
    return scores


@pytest.mark.parametrize("step", [0, 0.25], ids=["distinct", "tied"])
@pytest.mark.parametrize("name", WARPERS)
def test_the_same_tokens_stay(name, step):
    """transformers runs in fp64 here, since its sum of thousands of fp32 probabilities moves the edge by itself.

    Its sort is not stable, so of the tokens that tie at that edge only the number is fixed.
    """
    logits = torch.randn(16, 5003) * torch.linspace(0.5, 6, 16)[:, None]
    logits = (logits / step).round() * step if step else logits
    logits[:, ::7] = -torch.inf
    config = hf.GenerationConfig(do_sample=True)
    config._pad_token_tensor = None
    search = read_search(WARPERS[name], [hf.MaxLengthCriteria(9)], config, logits)
    expected = hf.LogitsProcessorList(WARPERS[name])(None, logits.double())
    actual = apply(search.rules, logits)
    torch.testing.assert_close(actual.sort().values, expected.float().sort().values)
    assert step or torch.equal(actual.isinf(), expected.isinf())


def test_each_token_gets_its_share_of_the_unit_interval():
    scores = torch.tensor([-torch.inf, 1.0, -torch.inf, -2.0, 3.0, 0.5, -torch.inf])
    points = torch.cat([torch.arange(100_000, dtype=torch.float64) / 100_000, torch.tensor([1 - 2**-53], dtype=float)])
    tokens, is_sound = draw(scores.expand(len(points), -1), points)
    shares = tokens.bincount(minlength=7) / len(points)
    torch.testing.assert_close(shares, scores.softmax(0), atol=3e-5, rtol=0)
    assert is_sound and not shares[scores.isinf()].any()


@pytest.mark.inductor
@pytest.mark.slow_unless("k-p")
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 12, "top_p": 0.9, "temperature": 0.8},
        {"top_k": 0, "top_p": 0.6},
        {"top_k": 0, "min_p": 0.1, "temperature": 0.4},
    ],
    ids=["k-p", "p", "min-p"],
)
def test_tokens_have_stocks_distribution(device, settings):
    """Every step's scores are what stock makes of its logits, and the first two tokens follow their joint law."""
    model, eager = twins("llama", device)
    inputs, rows = prompts(model, rows=1), 4000
    settings |= {"do_sample": True, "eos_token_id": None, "repetition_penalty": 1.2} | EVERYTHING
    output = model.generate(**inputs, max_new_tokens=5, num_return_sequences=rows, **settings)
    tokens = output.sequences[:, 7:]
    for step, scores in enumerate(output.scores):
        text = output.sequences[:50, : 7 + step]
        expected = eager.generate(text, attention_mask=torch.ones_like(text), max_new_tokens=1, **settings).scores[0]
        torch.testing.assert_close(scores[:50], expected, atol=1e-4, rtol=1e-4)
        assert scores.gather(1, tokens[:, step, None]).isfinite().all()

    law = torch.zeros(100, 100, device=device)
    law[tokens[:, 0]] = output.scores[1].softmax(1)
    expected = (rows * output.scores[0][0].softmax(0)[:, None] * law).flatten()
    seen, common = (100 * tokens[:, 0] + tokens[:, 1]).bincount(minlength=100**2), expected > 5
    chi_square, cells = ((seen - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert cells > 20 and abs(chi_square - cells) < 4 * (2 * cells) ** 0.5


def test_a_seed_repeats_its_tokens(device, ahead):
    """The first call compiles and records, and the later ones do not."""
    model, _ = twins("llama", device)
    inputs = prompts(model) | {"do_sample": True, "max_new_tokens": 20, "eos_token_id": list(range(3, 20))}
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append([model.generate(**inputs).tolist() for _ in range(2)])
    assert results[0] == results[1] != results[2] and results[0][0] != results[0][1]


def test_new_values_need_no_compile(device, reports):
    model, _ = twins("llama", device)
    for k, p, temperature in [(50, 0.9, 0.7), (7, 0.5, 1.3), (20, 0.95, 0.2)]:
        settings = {"do_sample": True, "top_k": k, "top_p": p, "temperature": temperature}
        output = model.generate(**prompts(model), max_new_tokens=5, **settings, **EVERYTHING)
        warpers = [hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(k), hf.TopPLogitsWarper(p)]
        expected = hf.LogitsProcessorList(warpers)(None, torch.cat(output.logits))
        torch.testing.assert_close(torch.cat(output.scores), expected)
    assert len(reports) == 3


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_scores_with_no_probabilities_raise(device, top_p):
    model, _ = twins("llama", device)
    with torch.no_grad():
        model.lm_head.weight[5] = torch.nan
    with pytest.raises(RuntimeError, match="scores hold NaN"):
        model.generate(**prompts(model), max_new_tokens=3, do_sample=True, top_p=top_p)


@pytest.mark.parametrize("vocabulary", [7, 2048, 5001])
def test_the_best_token_is_the_first_that_argmax_finds(device, vocabulary):
    scores = torch.randn(5, vocabulary, device=device)
    scores[1, [3, vocabulary // 2 + 1, -1]] = 9.0
    scores[2], scores[3, -1], scores[4, [vocabulary // 2, -2]] = -torch.inf, 9.0, torch.nan
    best = torch.compile(best_tokens) if device == "cuda" else best_tokens
    assert torch.equal(best(scores), scores.argmax(1))
