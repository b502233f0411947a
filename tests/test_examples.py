import subprocess
import sys

import pytest
import torch

from examples import embed, enable, explain, export, finetune, generate, pipelines, quantise, varlen_encoder
from tests import reference
from tests.accuracy import assert_accurate


@torch.no_grad()
def test_the_varlen_encoder_equals_plain_pytorch(device, monkeypatch):
    layer = varlen_encoder.EncoderLayer(width=64, heads=4).to(device, torch.float16)
    sequences = [torch.randn(length, 64, device=device).half() for length in (5, 150, 41)]
    actual = layer.encode(sequences)

    def rotary_(q, k, cos, sin):
        q[:], k[:] = reference.rotary(q, k, cos, sin)

    monkeypatch.setattr("fusedops.rotary_", rotary_)
    for name in ("attention_varlen", "add_layer_norm", "linear"):
        monkeypatch.setattr(f"fusedops.{name}", getattr(reference, name))
    plain = layer.encode(sequences)
    assert_accurate(actual, plain, layer.double().encode([sequence.double() for sequence in sequences]))


def test_the_varlen_encoder_runs(capsys):
    varlen_encoder.main()
    assert [float(line.split()[-1]) < 0.01 for line in capsys.readouterr().out.splitlines()] == [True] * 3


@pytest.mark.hub
def test_embed_ranks_the_right_answer_first(capsys):
    torch.compiler.reset()
    embed.main()
    assert "Fused kernels" in capsys.readouterr().out.splitlines()[1]


@pytest.mark.slow
@pytest.mark.hub
def test_enable_fills_in_the_blank(capsys, reports):
    enable.main()
    assert capsys.readouterr().out == "capital\n" and [report.fused["attention"] for report in reports] == [6]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("example", "answer"),
    [
        (pipelines.classify, ["POSITIVE", "NEGATIVE"]),
        (pipelines.retrieve, pipelines.ANSWERS[1]),
        (pipelines.rerank, pipelines.ANSWERS[1]),
    ],
)
def test_pipelines(example, answer, reports):
    assert example() == answer and [report.fused["attention"] for report in reports] == [6]


@pytest.mark.slow
@pytest.mark.hub
def test_an_exported_model_runs_in_a_new_process(tmp_path):
    path = str(tmp_path / "model.pt2")
    export.save(path)
    printed = subprocess.run([sys.executable, export.__file__, "run", path], capture_output=True, text=True)
    model = export.AutoModel.from_pretrained(export.NAME).to(export.DEVICE)
    batch = export.tokenise(export.TEXTS)
    embeddings = torch.nn.functional.normalize((model(**batch)[0] * batch["attention_mask"].unsqueeze(-1)).sum(1))
    assert printed.stdout.split()[-3:] == [f"{score:.2f}" for score in embeddings @ embeddings[0]], printed.stderr


@pytest.mark.slow
@pytest.mark.hub
def test_explain_says_what_to_change(capsys):
    explain.main()
    before, after = capsys.readouterr().out.split("\n\n")
    assert "the attention weights are returned: drop output_attentions" in before and "attention      6" in after


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("trl", [False, True], ids=["Trainer", "SFTTrainer"])
@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
def test_finetuning_follows_eager(reports, monkeypatch, full, trl, packed):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # which keeps it in fp32
    recipe = finetune.Recipe("distilbert/distilgpt2", full, trl, packed)
    losses = finetune.train(recipe)
    assert losses == pytest.approx(finetune.train(recipe, fused=False), abs=1e-3) and len(losses) == 50
    assert sum(losses[-10:]) < sum(losses[:10]) and 1 <= len(reports) <= 2
    assert all(report.fused["attention"] == 6 and report.packed == 6 * (not packed) for report in reports)


@pytest.mark.slow
@pytest.mark.hub
def test_generate_answers(capsys, reports):
    generate.main()
    assert "Paris" in capsys.readouterr().out and [report.fused["attention"] for report in reports] == [30, 0, 30]


@pytest.mark.slow
@pytest.mark.hub
def test_quantising_keeps_the_perplexity(capsys, reports):
    quantise.main()
    published, quantised, fused = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert fused == pytest.approx(quantised, rel=0.01) and quantised == pytest.approx(published, rel=0.05)
    assert [report.fused["linear"] for report in reports] == [30]
