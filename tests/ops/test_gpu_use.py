"""Streams, CUDA graphs, threads, devices and sizes that only a GPU meets."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.cuda.green_contexts

import fusedops
from tests import reference
from tests.accuracy import assert_accurate, check_op, gradients, widen
from tests.ops.samples import DIFFERENTIABLE, samples
from tests.tensors import offsets

pytestmark = pytest.mark.gpu


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def half(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_side_stream(name):
    sample = samples("cuda")[name]
    expected, first = getattr(fusedops, name)(**sample), next(iter(sample.values()))
    kept = first.clone()
    first.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a launch on another stream would see the zeros
        first.copy_(kept)
        actual = getattr(fusedops, name)(**sample)
    torch.cuda.synchronize()
    assert_same(actual, expected)


@pytest.fixture(scope="module")
def green():
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


def run_behind_a_copy(green, call, x):
    """The first round also loads kernels, which may synchronise."""
    kept = x.clone()
    for _ in range(2):
        x.zero_()
        torch.cuda.synchronize()
        green.set_context()
        try:
            torch.cuda._sleep(20_000_000)
            x.copy_(kept)
            result = call()
            torch.cuda.current_stream().synchronize()
        finally:
            green.pop_context()
        torch.cuda.synchronize()
    return result


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_green_context(name, green):
    sample, call = samples("cuda")[name], getattr(fusedops, name)
    actual = run_behind_a_copy(green, lambda: call(**sample), next(iter(sample.values())))
    torch.testing.assert_close(actual, call(**sample))  # the library picks its kernels by the number of SMs


def test_clusters_and_persistent_kernels_fit_a_green_context(green):
    x, weight, cache = half(8192, 512), half(2048, 512) / 23, half(1, 1, 2048, 64)
    heads = x.view(1, 8, -1, 64)

    def call():
        decoded = fusedops.attention(heads[:, :, :1], cache, cache)
        return fusedops.linear(x, weight, activation="gelu"), fusedops.attention(heads, heads, heads), decoded

    torch.testing.assert_close(run_behind_a_copy(green, call, x), call())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_cuda_graph_replays_on_new_data(name):
    sample, graph = samples("cuda")[name], torch.cuda.CUDAGraph()
    getattr(fusedops, name)(**sample)
    with torch.cuda.graph(graph):
        captured = getattr(fusedops, name)(**sample)
    for key, fresh in samples("cuda")[name].items():
        if isinstance(fresh, torch.Tensor):
            sample[key].copy_(fresh)
    graph.replay()
    assert_same(captured, getattr(fusedops, name)(**sample))


def test_a_kernel_is_first_used_inside_a_capture_and_its_counter_restarts():
    q, ends, graph = half(9000, 8, 216), offsets([3000] * 3, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fusedops.attention_varlen(q, q, q, ends, ends, 9000, 9000)
    for lengths in ([100, 8000, 900], [4000, 0, 4000]):
        ends.copy_(offsets(lengths, "cuda"))
        graph.replay()
        assert_same(captured, fusedops.attention_varlen(q, q, q, ends, ends, 9000, 9000))


def test_first_use_from_new_threads():
    inputs = [(half(9, width), half(width)) for width in (3000, 3000, 5000, 5000)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arguments: fusedops.rms_norm(*arguments), inputs))
    assert_same(results, [check_op("rms_norm", *arguments) for arguments in inputs])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_tensors_on_another_device_than_the_current_one(name):
    check_op(name, **samples("cuda:1")[name])
    assert torch.cuda.current_device() == 0


def test_running_out_of_memory_raises_torchs_own_error():
    with pytest.raises(torch.OutOfMemoryError):
        fusedops.rms_norm(half(1, 1024).expand(2**29, 1024), None)


class TestLarge:
    """One test at a time holds many gigabytes, so these share a class."""

    @pytest.fixture(autouse=True)
    def room(self):
        if torch.cuda.mem_get_info()[0] < 20 * 2**30:
            pytest.skip("needs 20 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()

    def test_more_than_2_to_the_31_elements(self):
        x = half(2**15 + 8, 2, 256, 128)
        tail, gain, weight, table = x[-4:], half(128), half(128, 128), half(1, 1, 256, 64)
        assert x.numel() > 2**31
        calls = [
            lambda x: fusedops.layer_norm(x, gain),
            lambda x: fusedops.rotary(x, x[:, :0], table, table)[0],
            lambda x: fusedops.attention(x, x, x, causal=True),
        ]
        for call in calls:
            assert_same(call(x)[-4:], call(tail))
        for layer in (weight, weight[:127]):
            ours = fusedops.linear(x, layer, activation="relu")[-4:].clone()
            assert_accurate(
                ours, *(reference.linear(*inputs, None, "relu") for inputs in ((tail, layer), widen((tail, layer))))
            )

    @pytest.mark.parametrize("outputs", [64, 63])
    @pytest.mark.parametrize("name", ["linear", "gated_linear", "matmul", "linear_cross_entropy"])
    @pytest.mark.parametrize("spread", ["x", "weight"])
    def test_rows_that_lie_far_apart(self, name, outputs, spread):
        x, weight = half(3, 64), half(outputs, 64) / 8
        dense = {"x": x, "weight": weight}[spread]
        stride = 2**31 // (len(dense) - 1) // 8 * 8 + 8 * (spread == "weight")
        apart = dense.new_empty(stride * len(dense)).as_strided(dense.shape, (stride, 1)).copy_(dense)

        def call(function, x, weight):
            rest = {"linear": [weight], "gated_linear": [weight, weight], "matmul": [weight.T]}
            return gradients(function, x, *rest.get(name, [weight, torch.tensor([0, 5, 9], device="cuda")]))

        actual = call(getattr(fusedops, name), *((apart, weight) if spread == "x" else (x, apart)))
        plain = getattr(reference, name)  # on the dense ones, since PyTorch's own product has the fault
        assert_accurate(actual, call(plain, x, weight), call(plain, *widen((x, weight))))

    def test_memory_grows_linearly_to_131072_causal_tokens(self):
        q, k, v = half(3, 1, 4, 131072, 128)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = fusedops.attention(q, k, v, causal=True)
        assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 2**20
        for end in (64, 70000, 131072):
            inputs = q[:, :, end - 64 : end], k[:, :, :end], v[:, :, :end]
            expected = (reference.attention(*each, causal=True) for each in (inputs, widen(inputs)))
            assert_accurate(out[:, :, end - 64 : end], *expected)
