import pytest
import torch

from examples import embed, varlen_encoder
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
