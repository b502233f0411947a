"""A batch that is too small to gain by packing runs padded, and gives the same zeros."""

import pytest
import torch
from torch._dynamo.utils import counters

import fusedops
from fusedops.ops.library import native
from fusedops.patterns.padding import pack, worth
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import LAYERS, batch
from tests.rewrite.test_skip_padding import ON, assert_matches_where_real, encoder, packing, ragged
from tests.rewrite.test_skip_padding_generated import GROUP, SEEDS, check
from tests.tensors import need_attention
from tests.training.harness import assert_trains_like_eager, labelled, step


@pytest.fixture(autouse=True)
def packs_any_batch(monkeypatch):
    """In place of the fixture of this name, every device chooses as an H100 does."""
    monkeypatch.setattr(worth, "card_of", lambda _: native.Card.typical(90))
    assert pack.least_tokens is worth.least_tokens


@pytest.mark.parametrize("name", ["bert", "mistral", "gpt2", pytest.param("t5", marks=pytest.mark.slow)])
def test_the_outputs_hold_zeros(device, name):
    model, inputs = encoder(name, device), ragged(device) | {"output_hidden_states": True}
    model(**inputs)
    compiled, backend = packing(model)
    assert_matches_where_real(compiled(**inputs), model, inputs)
    assert not backend.report.packed and not backend.report.skipped and not backend.calls("_attention_kept_rows")
    assert "faster padded" in str(backend.report) and len(backend.calls("_flash_attention")) == LAYERS


@pytest.mark.slow_unless("-0$")
@pytest.mark.parametrize("start", range(0, SEEDS // 2, GROUP))
def test_generated_programs(device, start, reports, monkeypatch):
    """Those with dynamic sizes take the packed graph, on all of their rows."""
    monkeypatch.setattr(pack, "least_tokens", lambda *_: 1000)
    for seed in range(start, start + GROUP):
        check(seed, device, Rewritten(skip_padding=True))
    assert any(report.too_small_to_pack for report in reports) and any(report.packed for report in reports)


@pytest.mark.parametrize("name", ["bert", "mistral", pytest.param("t5", marks=pytest.mark.slow)])
def test_a_small_batch_of_dynamic_sizes_needs_no_count(device, name):
    model, inputs = encoder(name, device), ragged(device)
    compiled, backend = packing(model, dynamic=True)
    assert_matches_where_real(compiled(**inputs), model, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        compiled(**inputs)
    rows = [event.input_shapes[0][0] for event in profile.events() if event.name == "fusedops::_flash_attention"]
    assert backend.report.packed == LAYERS and set(rows) == {inputs["input_ids"].numel()}


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@torch.enable_grad()
def test_training(device, dropout):
    need_attention(device, torch.float32)
    model, inputs = labelled("bert", device)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = dropout
    compiled, backend = packing(model)
    actual = step(lambda **inputs: compiled(**inputs).loss, model, inputs)
    assert backend.report.too_small_to_pack and not backend.calls("_attention_kept_rows")
    if not dropout:
        assert_trains_like_eager(actual, model, inputs)


@pytest.mark.parametrize(
    ("dynamic", "has_cuda_graphs", "packed"), [(False, False, [0, 1]), (True, False, [1]), (True, True, [0, 1])]
)
def test_the_size_decides(monkeypatch, reports, dynamic, has_cuda_graphs, packed):
    """Dynamic sizes cost a second compile only where a CUDA graph is at stake."""
    monkeypatch.setattr(worth, "LEAST_MILLISECONDS", 0.005)
    model = encoder("bert", "cpu")
    backend = Rewritten(**ON, inductor={"triton.cudagraphs": has_cuda_graphs})
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    for inputs in (batch("cpu", 3, 9), batch("cpu", 40, 100)):
        assert_matches_where_real(compiled(**inputs), model, inputs)
    assert [report.packed // LAYERS for report in reports] == packed


@pytest.mark.slow
def test_it_runs_under_a_cuda_graph(device):
    model, options = encoder("bert", device, torch.float16), ON | {"mode": "reduce-overhead"}
    compiled = torch.compile(model, backend="fusedops", options=options)
    counters.clear()
    for turn in range(4):
        inputs = ragged(device)
        inputs["attention_mask"][0, turn + 2 :] = 0
        assert_matches_where_real(compiled(**inputs), model, inputs)
    assert "CUDA graphs: 1 of the model's 1 graphs" in str(fusedops.explain(model, **inputs, options=options))
    assert device == "cpu" or counters["inductor"]["cudagraph_skips"] == 0
