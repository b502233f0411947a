"""Runs in compiled models: each gives the numbers of the code that it replaces, and changes nothing for the user."""

import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

import fusedops
from fusedops import backend
from fusedops.ops.run import Run
from tests.rewrite.models import batch, build
from tests.tensors import need_attention, random
from tests.training.harness import labelled, step

CPU_PROFILE = partial(torch.profiler.profile, activities=[torch.profiler.ProfilerActivity.CPU])


class Blocks(torch.nn.Module):
    """Every op of it is ours, or a plain product."""

    def __init__(self, width=32, layers=3):
        super().__init__()
        self.ups, self.downs = (torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers)) for _ in "ud")

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = F.layer_norm(x + down(F.gelu(up(x))), x.shape[-1:])
        return x, x @ x.mT


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    """Every call of a run from now on."""
    seen, call = [], Run.__call__
    monkeypatch.setattr(Run, "__call__", lambda run, *args: seen.append(run) or call(run, *args))
    return seen


@pytest.fixture
def blocks(device, calls):
    model, x = Blocks().to(device).requires_grad_(False), random(5, 7, 32, device=device, dtype=torch.float32)
    compiled = torch.compile(model, backend="fusedops", dynamic=True)
    compiled(x)
    assert len(calls) == 1
    return model, compiled, x


def with_and_without_runs(monkeypatch, function):
    results = []
    with config.patch(fx_graph_cache=False):
        for _ in range(2):
            torch.compiler.reset()
            torch.manual_seed(1)
            results.append(function())
            monkeypatch.setattr(backend, "form_runs", lambda code: code)
    return results


@pytest.mark.parametrize(
    ("name", "skip_padding"), [("bert", False), pytest.param("llama", True, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_a_models_layers_are_one_run(device, monkeypatch, calls, name, skip_padding):
    need_attention(device, torch.float32)
    model, inputs = build(name, device, sizes={"num_hidden_layers": 3}), batch(device)
    model.config.use_cache = False

    def encode():
        compiled = torch.compile(model, backend="fusedops", dynamic=True, options={"skip_padding": skip_padding})
        return compiled(**inputs)[0]

    torch.testing.assert_close(*with_and_without_runs(monkeypatch, encode), rtol=0, atol=0)
    assert 1 <= len(calls) <= 2  # a rotary table is made after the first projections


def test_training(device, monkeypatch, calls):
    model, inputs = labelled("bert", device)
    phases = []

    def train():
        # With more threads, Inductor sums an embedding's gradient in any order.
        compiled = torch.compile(model, backend="fusedops", options={"skip_padding": True, "cpp.threads": 1})

        def forward(**inputs):
            outputs = compiled(**inputs)
            phases.append(len(calls))
            return outputs

        return step(forward, model, inputs)

    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {}  # on a GPU, atomic adds have no order
    torch.testing.assert_close(*with_and_without_runs(monkeypatch, train), **exact)
    assert 0 < phases[0] < phases[1] == len(calls), "the forward has runs, and so has the backward"


def test_results_are_fresh_and_own_no_more_than_their_memory(blocks):
    model, compiled, x = blocks
    results = [*compiled(x), *compiled(x + 1)]
    torch.testing.assert_close(results, [*model(x), *model(x + 1)])
    assert len({y.data_ptr() for y in results}) == 4
    assert all(y.untyped_storage().nbytes() == y.nbytes and not y._is_view() for y in results)


def test_changed_weights_are_seen(blocks):
    model, compiled, x = blocks
    model.ups[1].weight.mul_(2)
    model.downs[2].weight.data = torch.randn_like(model.downs[2].weight) / 6
    torch.testing.assert_close(compiled(x), model(x))


def test_threads(blocks):
    model, compiled, x = blocks
    inputs = [x[: 2 + i % 4, : 2 + i % 6].contiguous() + i for i in range(200)]
    # Before torch 2.13, threads that call under `dynamic=True` can leave that setting on for the whole process.
    with torch._dynamo.config.patch(assume_static_by_default=True), ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(compiled, inputs)), list(map(model, inputs)))


@pytest.mark.gpu
def test_a_side_stream(calls):
    model, x = Blocks().cuda().requires_grad_(False), torch.zeros(5, 7, 32, device="cuda")
    compiled, stream = torch.compile(model, backend="fusedops"), torch.cuda.Stream()
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        results = compiled(x.normal_())
    stream.synchronize()
    torch.testing.assert_close(results, model(x))
    assert len(calls) == 2


def test_the_profiler_names_each_op_and_its_shapes(blocks):
    _, compiled, x = blocks
    with CPU_PROFILE(record_shapes=True) as profile:
        compiled(x)
    events = [event for event in profile.events() if event.name.startswith("fusedops::")]
    assert [event.name for event in events] == ["fusedops::_linear", "fusedops::_linear_norm"] * 3
    assert events[0].input_shapes[:4] == [[5, 7, 32], [32, 32], [32], []]
    assert [e.input_shapes[:2] for e in profile.events() if e.name == "aten::bmm"] == [[[5, 7, 32], [5, 32, 7]]]


@pytest.mark.filterwarnings("ignore:fusedops fused nothing")
def test_an_error_names_its_op_and_the_next_call_works(device, calls):
    def function(x, gain):
        return fusedops.rms_norm(fusedops.layer_norm(x, None), gain, eps=-1.0)

    x = random(4, 8, device=device, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"^rms_norm: eps is -1"):
        torch.compile(function, backend="fusedops")(x, x[0].clone())
    assert len(calls) == 1
    model = Blocks(8).to(device).requires_grad_(False)
    torch.testing.assert_close(torch.compile(model, backend="fusedops")(x), model(x))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:fusedops fused nothing")
def test_running_out_of_memory_in_the_first_call_raises_torchs_own_error(calls):
    """torch makes that call under a dispatch mode, so the allocator's error is already set in Python."""
    x = torch.ones(1, 1024, device="cuda").expand(2**29, 1024)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        torch.compile(lambda x: fusedops.rms_norm(fusedops.layer_norm(x, None), None), backend="fusedops")(x)
    assert len(calls) == 1


def test_a_freed_weight_is_named(blocks):
    model, compiled, x = blocks
    model.ups[2].weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight needs 4096 bytes, but its storage holds 0"):
        compiled(x)
    model.ups[2].weight.untyped_storage().resize_(4096)


def test_nothing_outlives_a_call(blocks):
    _, compiled, x = blocks
    x = x.clone()
    alive = [weakref.ref(each) for each in (x, *compiled(x))]
    del x
    gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_memory_does_not_grow_with_the_shapes(blocks, device, calls):
    _, compiled, _ = blocks
    shapes = [(rows, length) for rows in range(2, 42) for length in range(2, 52)]
    with CPU_PROFILE(profile_memory=True) as profile:
        for shape in shapes:
            compiled(torch.ones(*shape, 32, device=device))
    changes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert len(shapes) == 2000 and len(calls) == 2001 and len(set(calls)) == 1
    assert changes and sum(changes) == 0


def peak_bytes(function):
    with CPU_PROFILE(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max().item()


def test_a_run_frees_what_was_saved_as_it_goes(monkeypatch, calls):
    """Each layer has its own width, so that no freed tensor suits a later one. All together they hold 100 MB."""
    widths = range(256, 320, 8)
    weights = [(torch.randn(wide + 8, wide) / 16).requires_grad_() for wide in widths]

    def function(x):
        for weight in weights:
            x = F.gelu(F.linear(x, weight))
        return x.sum()

    def train():
        compiled, x = torch.compile(function, backend="fusedops"), torch.randn(6000, widths[0])
        compiled(x).backward()
        return peak_bytes(lambda: compiled(x).backward())

    with_runs, without = with_and_without_runs(monkeypatch, train)
    assert len(calls) >= 4 and with_runs <= without + 2**24


def test_a_signal_stops_a_run():
    """The run would take seconds. The handler calls an op too, whose result the run must not take for its own."""
    model, x, seen = Blocks(1024, 8).requires_grad_(False), torch.randn(8, 1024), []
    compiled, many = torch.compile(model, backend="fusedops", dynamic=True), x.repeat(2048, 1)
    compiled(x)

    def handler(*_):
        seen.extend([fusedops.rms_norm(x, None), fusedops.rms_norm(-x, None)])
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, handler)
    with CPU_PROFILE() as profile, pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        compiled(many)
    signal.signal(signal.SIGALRM, previous)
    assert sum(event.name == "fusedops::_linear" for event in profile.events()) < 8
    torch.testing.assert_close(seen, [F.rms_norm(x, [1024], eps=1e-6), F.rms_norm(-x, [1024], eps=1e-6)])


@pytest.mark.gpu
def test_a_plain_product_obeys_torchs_precision(calls):
    model, x = Blocks(256).cuda().requires_grad_(False), torch.randn(2, 300, 256, device="cuda")
    for allowed in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        hidden, scores = torch.compile(model, backend="fusedops")(x)
        assert ((scores - hidden.double() @ hidden.double().mT).abs().max() > 2e-3) == allowed
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore:fusedops fused nothing")
def test_stock_inductor_has_no_runs(calls):
    def function(x):
        return fusedops.rms_norm(fusedops.layer_norm(x, None), None)

    for name in ("fusedops", "inductor"):
        _, [code] = run_and_get_code(torch.compile(function, backend=name), torch.randn(4, 8))
        assert ("fusedops_run_0" in code) == (name == "fusedops")
    assert len(calls) == 1
