"""A run that meets the same sizes and addresses again launches a CUDA graph. Nothing but its speed may show that."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusedops.ops.run import Run
from fusedops.patterns.inductor.runs import form_runs
from tests.runs.test_statements import GLOBALS, module_of
from tests.tensors import random

pytestmark = pytest.mark.gpu

OPS = "torch.ops.fusedops"
LAYERS = f"""
buf0 = {OPS}._norm.default(arg0_1, None, None, None, 1e-05, True, 1)
buf1 = {OPS}._linear.default(buf0, arg1_1, None, 'gelu')
del buf0
buf2 = {OPS}._norm.default(buf1, arg0_1, None, None, 1e-05, True, 1, 0.0, DROPOUT)
del buf1
buf3 = {OPS}._linear.default(buf2, arg1_1, None, 'relu')
MORE
buf4 = reinterpret_tensor(buf3, (s0 - 1, 32), (64, 1), 96)
return (buf2, buf4)
"""
WARM_CALLS = 6


class Layers:
    def __init__(self, more="", dropout=0.0):
        code = module_of(LAYERS.replace("MORE", more).replace("DROPOUT", str(dropout)))
        exec(code, plain := dict(GLOBALS))
        exec(form_runs(code), formed := dict(GLOBALS))
        self.plain, self.formed = plain["call"], formed["call"]
        [self.run] = (each for each in formed.values() if isinstance(each, Run))
        self.weight = random(64, 64, device="cuda", dtype=torch.float16, scale=0.2)

    def __call__(self, x):
        return self.formed(x, self.weight, len(x))

    def check(self, x, calls=1):
        """Leaves the allocator as it found it."""
        for _ in range(calls):
            x.normal_()
            torch.testing.assert_close(self(x), self.plain(x, self.weight, len(x)), rtol=0, atol=0)

    @property
    def replays(self):
        return self.run.native.replayed_calls


@pytest.fixture
def x():
    return random(9, 64, device="cuda", dtype=torch.float16)


@pytest.fixture
def layers(x):
    layers = Layers()
    layers.check(x, WARM_CALLS)
    assert layers.replays > 0
    return layers


def test_results_are_fresh(layers, x):
    before, previous = layers.replays, layers(x)
    for _ in range(12):
        expected = [y.clone() for y in previous]
        results = layers(x.normal_())
        torch.testing.assert_close(list(previous), expected, rtol=0, atol=0)
        torch.testing.assert_close(results, layers.plain(x, layers.weight, len(x)), rtol=0, atol=0)
        previous = results
    assert layers.replays > before


def test_a_caller_who_keeps_every_result(layers, x):
    kept = [(x.normal_().clone(), layers(x)) for _ in range(40)]
    for given, results in kept:
        torch.testing.assert_close(results, layers.plain(given, layers.weight, len(x)), rtol=0, atol=0)


def test_weights_are_read_as_they_are(layers, x):
    before = layers.replays
    layers.weight.mul_(-2)
    layers.check(x)
    assert layers.replays == before + 1
    for change in (torch.t, torch.randn_like):
        layers.weight = change(layers.weight)
        layers.check(x, WARM_CALLS)


def test_the_same_address_as_another_type_or_with_less_behind_it(layers, x):
    weight = layers.weight
    layers.weight = weight.view(torch.bfloat16)
    with pytest.raises(ValueError, match="weight is bfloat16"):
        layers(x)
    layers.weight = weight
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or resized"):
        layers(x)
    weight.untyped_storage().resize_(weight.nbytes)


def test_a_replay_holds_no_memory(x):
    layers, before = Layers(), torch.cuda.memory_allocated()
    for rows in range(2, 10):
        layers.check(x[:rows], WARM_CALLS)
    assert layers.replays >= 8 and torch.cuda.memory_allocated() == before


def test_new_shapes_and_large_calls_are_not_replayed():
    layers, x = Layers(), random(1 << 17, 64, device="cuda", dtype=torch.float16)
    for rows in [*range(2, 30)] * 3 + [len(x)] * WARM_CALLS:
        layers.check(x[:rows])
    assert layers.replays == 0


@pytest.mark.parametrize("change", [{"more": "extern_kernels.mm(buf2, arg1_1, out=buf3)"}, {"dropout": 0.5}])
def test_what_torch_does_is_done_every_time(x, change):
    layers = Layers(**change)
    for seed in range(WARM_CALLS):
        torch.manual_seed(seed)
        expected = layers.plain(x.normal_(), layers.weight, len(x))
        torch.manual_seed(seed)
        x.normal_()
        torch.testing.assert_close(layers(x), expected, rtol=0, atol=0)
    assert layers.replays == 0


def test_the_profiler_still_sees_each_op(layers, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layers(x)
    assert sum(event.name.startswith("fusedops::") for event in profile.events()) == 4


def test_threads_on_streams_of_their_own(layers):
    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = x.clone()
            torch.cuda._sleep(10**7)
            layers.check(x, 30)

    before, inputs = layers.replays, [random(9, 64, device="cuda", dtype=torch.float16) for _ in range(4)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs))
    assert layers.replays > before


def test_the_callers_own_graph(layers, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(WARM_CALLS):
            results = layers(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, layers.plain(x, layers.weight, len(x)), rtol=0, atol=0)


def test_another_threads_capture_is_not_spoiled(x):
    layers, stream, y = Layers(), torch.cuda.Stream(), torch.ones(4, device="cuda")

    def work():
        with torch.cuda.stream(stream):
            for _ in range(WARM_CALLS):
                layers(x)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layers(x)  # loads the kernels, and leaves torch with memory for this stream
    graph, thread = torch.cuda.CUDAGraph(), threading.Thread(target=work)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        thread.start()
        thread.join()
        y.add_(1)
        graph.capture_end()
    graph.replay()
    assert layers.replays > 0 and y.tolist() == [2.0] * 4
