"""Models with linear attention."""

import importlib.util
import warnings

import pytest
import torch

import fusedops
from fusedops import linear_attention
from fusedops.internals.patches import mend_transformers
from tests.optimize.harness import assert_same_generation, prompts, twins
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import LAYERS, batch, build

HAS_KERNELS = importlib.util.find_spec("fla") is not None
without_kernels = pytest.mark.skipif(HAS_KERNELS, reason="flash-linear-attention is installed")


@pytest.fixture
def advice():
    linear_attention._advise.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: sum("pip install flash-linear-attention" in str(each.message) for each in caught)


def fused(reports, family):
    return sum(report.fused[family] for report in reports)


@without_kernels
@pytest.mark.slow_unless("qwen3_5")
@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next"])
def test_the_loop_is_not_traced_and_all_around_it_is(device, name, reports, advice):
    model, eager = twins(name, device, LAYERS)
    assert_same_generation(model, eager, prompts(model, length=70), max_new_tokens=4)
    compiled = len(reports)
    assert_same_generation(model, eager, prompts(model, length=200), max_new_tokens=4)
    assert len(reports) == compiled, "an unrolled loop is compiled again for each number of chunks"
    assert all(fused(reports, family) for family in ("attention", "norm", "rotary", "linear"))
    fusedops.optimize(eager)
    assert advice() == 1


@without_kernels
@torch.no_grad()
def test_another_compile_still_traces_it_and_is_advised_too(advice):
    model, inputs = build("qwen3_5_text", "cpu"), batch("cpu", length=5)
    fusedops.restore(fusedops.optimize(model))
    linear_attention._advise.cache_clear()
    backend = Rewritten(families=())
    torch.testing.assert_close(torch.compile(model, backend=backend, fullgraph=True)(**inputs)[0], model(**inputs)[0])
    linear_attention.advise_if_unrolled(backend.graphs[0])
    assert advice() == 2


def test_transformers_does_not_take_a_compile_for_an_export():
    hub = pytest.importorskip("transformers.integrations.hub_kernels")
    if not hasattr(hub, "is_torchdynamo_exporting"):
        pytest.skip("this transformers does not ask")

    class Asks(torch.nn.Module):
        def forward(self, x):
            return x + hub.is_torchdynamo_exporting()

    mend_transformers()
    x = torch.zeros(1)
    assert torch.compile(Asks(), backend="eager", fullgraph=True)(x) == 0
    assert torch.export.export(Asks(), (x,), strict=False).module()(x) == 1


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_KERNELS, reason="needs flash-linear-attention")
def test_with_the_package(reports, advice):
    model, eager = twins("qwen3_5_text", "cuda", LAYERS)
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True} | prompts(model, length=70)
    actual, expected = (each.generate(**settings) for each in (model, eager))
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-2, rtol=1e-2)  # its kernels multiply in TF32
    assert all(fused(reports, family) for family in ("attention", "norm", "rotary", "linear")) and not advice()
