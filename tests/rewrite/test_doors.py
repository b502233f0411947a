"""The ways into torch.compile, and the settings that people compile with."""

import json
import re
import subprocess
import sys
import threading

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import fusedops
from fusedops import _native
from tests.rewrite.harness import assert_all_ran, launches
from tests.rewrite.models import assert_matches_eager, batch, build, counts
from tests.rewrite.test_backend import block, ops_run
from tests.tensors import need_attention


def check_compiled(compiled, model, name, device):
    compiled(**batch(device))
    inputs = batch(device)
    output, ran = launches(compiled, **inputs)
    assert_all_ran(ran, counts(name))
    assert_matches_eager(output, model, inputs)


def twins(name, device):
    """A model to compile in place, and one to leave."""
    need_attention(device, torch.float32)
    models = build(name, device), build(name, device)
    models[1].load_state_dict(models[0].state_dict())
    return models


def test_compiling_in_place(device):
    compiled, model = twins("bert", device)
    compiled.compile(backend="fusedops", fullgraph=True)
    check_compiled(compiled, model, "bert", device)


@pytest.mark.slow_unless("bert")
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_compiling_each_layer(device, name, reports):
    compiled, model = twins(name, device)
    for layer in compiled.layers if name == "llama" else compiled.encoder.layer:
        layer.compile(backend="fusedops", fullgraph=True)
    inputs = batch(device) | {"use_cache": False}
    assert_matches_eager(compiled(**inputs), model, inputs)
    assert [report.fused for report in reports] == [counts(name, layers=1) | {"norm": 2}]


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode(mode):
    assert ops_run(block, (torch.randn(5, 16), torch.randn(16, 16)), mode=mode) == {"_linear", "_norm"}


@pytest.mark.slow_unless("llama")
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_freezing(device, name):
    model, _ = twins(name, device)
    with config.patch(freezing=True):
        check_compiled(torch.compile(model, backend="fusedops"), model, name, device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "mistral"])
def test_fifty_shapes_compile_no_more_than_stock_and_build_no_kernel(device, name):
    model = build(name, device, torch.float32 if device == "cpu" else torch.float16)
    large = 1 if device == "cpu" else 8
    shapes = [(3, 37), (4, 50), *((2 + i % 5 * large, 2 + i * i * large // 40) for i in range(48))]
    graphs = {}
    for backend in ("eager", "fusedops"):  # Dynamo alone compiles no more often than with Inductor
        torch.compiler.reset()
        counters.clear()
        compiled, builds = torch.compile(model, backend=backend), []
        for index, shape in enumerate(shapes):
            inputs = batch(device, *shape) | {"use_cache": False}
            output = compiled(**inputs)
            builds.append(_native.cache_state().compiles + _native.cache_state().hits)
            if backend == "fusedops" and index % 7 == 2:
                assert_matches_eager(output, model, inputs)
        graphs[backend] = counters["stats"]["unique_graphs"]
    assert graphs["fusedops"] <= graphs["eager"] and builds[1] == builds[-1]


def test_what_the_layers_share_is_computed_once():
    _, [code] = run_and_get_code(torch.compile(build("llama", "cpu"), backend="fusedops"), **batch("cpu"))
    tables = re.findall(r"fusedops\._rotary\.default\(.*(buf\d+)\D.*(buf\d+)\D", code)
    assert len(tables) == 2 and tables[0] == tables[1]


def test_a_warm_start_hits_the_caches_and_reports_the_same(tmp_path, monkeypatch):
    program = """
import json, torch, fusedops
layer, x = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.ones(2, 3, 16).cumsum(2)
with torch.no_grad():
    compiled = torch.compile(layer, backend="fusedops")
    torch.testing.assert_close(compiled(x), layer(x))
    with torch.profiler.profile() as profile:
        compiled(x)
    ran = sorted(event.name for event in profile.events() if "fusedops" in event.name)
    hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
    print(json.dumps([hits, ran, fusedops.explain(layer, x).fused]))
"""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    cold, warm = (json.loads(subprocess.check_output([sys.executable, "-c", program])) for _ in range(2))
    assert (cold[0], warm[0]) == (0, 1) and cold[1:] == warm[1:]
    assert len(warm[1]) == sum(warm[2].values()) == 4


@pytest.fixture
def plain():
    """Runs a function that plain torch.compile made, with no reset between, and names the families that ran."""
    compiled, inputs = torch.compile(block), (torch.randn(5, 16), torch.randn(16, 16))

    @torch.no_grad()
    def run():
        compiled(*inputs)
        result, ran = launches(compiled, *inputs)
        torch.testing.assert_close(result, block(*inputs))
        return {family for family, count in ran.items() if count}

    yield run
    fusedops.disable()


def test_enable_and_disable(plain):
    before = config.get_config_copy(), vars(torch._TorchCompileInductorWrapper).copy()
    assert plain() == set()
    fusedops.enable()
    fusedops.enable()
    assert plain() == {"linear", "norm"}
    fusedops.enable(disable=["norm"])
    assert plain() == {"linear"}
    fusedops.disable()
    assert plain() == set()
    assert config.get_config_copy() == before[0]
    assert vars(torch._TorchCompileInductorWrapper)["__call__"] is before[1]["__call__"]


def test_enable_keeps_the_users_pass(plain):
    graphs = []
    with config.patch(pre_grad_custom_pass=lambda graph: graphs.append(graph)):
        own = config.pre_grad_custom_pass
        fusedops.enable()
        assert plain() == {"linear", "norm"} and len(graphs) == 1
        fusedops.disable()
        assert config.pre_grad_custom_pass is own


def test_enable_reaches_other_threads(plain):
    fusedops.enable()
    results = []
    thread = threading.Thread(target=lambda: results.append(plain()))
    thread.start()
    thread.join()
    assert results == [{"linear", "norm"}]


def test_a_bad_option_leaves_enable_off(plain):
    with pytest.raises(ValueError, match="'fast' is neither"):
        fusedops.enable(fast=True)
    assert plain() == set()
