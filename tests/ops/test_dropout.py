import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusedops
from tests import reference
from tests.accuracy import assert_accurate, gradients, widen
from tests.tensors import offsets, random


def seeded(function):
    def run(*args, **options):
        torch.manual_seed(7)
        return function(*args, **options)

    return run


def attention_mask(device, batch, heads, queries, keys, p):
    """Which weights stay, read off the output through one-hot values, 256 keys at a time."""
    q, k = (torch.zeros(batch, heads, tokens, 256, device=device).half() for tokens in (queries, keys))
    values = torch.eye(keys, -(-keys // 256) * 256).to(k).split(256, 1)
    parts = [seeded(fusedops.attention)(q, k, v.expand_as(k), dropout_p=p) for v in values]
    return torch.cat(parts, -1)[..., :keys] != 0


def norm_mask(device, *shape, p):
    ones = torch.ones(shape, device=device)
    return seeded(fusedops.add_rms_norm)(ones, 0 * ones, None, dropout_p=p)[1] != 0


MASKS = {
    "attention": lambda device, p: attention_mask(device, 3, 4, 300, 256, p),
    "norm": lambda device, p: norm_mask(device, 3, 4, 300, 256, p=p),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("p", [0.003, 0.1, 0.5])
def test_the_rate_and_the_independence(device, kind, p):
    dropped = (~MASKS[kind](device, p)).double().cpu()
    noise = (dropped - p) / math.sqrt(p * (1 - p))

    def is_noise(values):
        return abs(values.mean().item()) * math.sqrt(values.numel()) < 5

    assert is_noise(noise)
    for axis, size in enumerate(noise.shape):
        for lag in (lag for lag in (1, 2, 4, 8, 16, 64, 128) if lag < size):
            assert is_noise(noise.narrow(axis, 0, size - lag) * noise.narrow(axis, lag, size - lag)), (axis, lag)
    square = noise[..., :256, :]
    assert is_noise((square * square.mT)[..., torch.ones(256, 256).triu(1).bool()])


def test_the_generator_is_philox(device):
    """Random123's known answer for a key and a counter of zeros, read 16 bits at a time by moving the threshold."""
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones, seed = torch.ones(1, 8, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    for column, draw in enumerate(word >> shift & 0xFFFF for word in words for shift in (0, 16)):
        for threshold in (draw, draw + 1):
            total = torch.ops.fusedops._add_norm(
                ones, 0 * ones, None, None, 0.0, False, 0, 0.0, threshold / 2**16, seed
            )[1]
            assert bool(total[0, column]) == (threshold == draw)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 3.0}], ids=["plain", "capped"])
def test_attention_gradients_under_the_recovered_mask(qkv, device, dim, options):
    inputs, factors = qkv(200, 300, dim), attention_mask(device, 2, 4, 200, 300, 0.2) * 1.25
    plain = partial(reference.attention, factors=factors, **options)
    actual = gradients(seeded(fusedops.attention), *inputs, dropout_p=0.2, **options)
    assert_accurate(actual, gradients(plain, *inputs), gradients(plain, *widen(inputs)))


@pytest.mark.parametrize("length", [150, 40])
def test_a_packed_sequence_is_dropped_as_that_sample_would_be(qkv, device, length):
    inputs, ends = qkv(length, length), offsets([length, length], device)

    def packed(*tensors):
        out = fusedops.attention_varlen(
            *(x.transpose(1, 2).flatten(0, 1) for x in tensors), ends, ends, length, length, dropout_p=0.5
        )
        return out.unflatten(0, (2, length)).transpose(1, 2)

    plain = partial(reference.attention, factors=2 * attention_mask(device, 2, 4, length, length, 0.5))
    assert_accurate(gradients(seeded(packed), *inputs), gradients(plain, *inputs), gradients(plain, *widen(inputs)))


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
@pytest.mark.parametrize("width", [768, 37, 20000])
def test_norm_gradients_under_the_recovered_mask(device, dtype, name, width):
    inputs = [random(*shape, device=device, dtype=dtype) for shape in 2 * [(9, width)] + 2 * [(width,)]]
    kept = norm_mask(device, 9, width, p=0.2)

    def plain(x, *rest):
        return getattr(reference, name)(x * kept / 0.8, *rest)

    actual = gradients(seeded(getattr(fusedops, name)), *inputs, dropout_p=0.2)
    assert_accurate(actual, gradients(plain, *inputs), gradients(plain, *widen(inputs)))


def block(x, p=0.3):
    return fusedops.add_layer_norm(fusedops.attention(x, x, x, dropout_p=p), x, None, dropout_p=p)[0]


@pytest.fixture
def x(device):
    return random(2, 2, 60, 32, device=device, dtype=torch.float16)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_each_call_is_fresh_and_a_seed_repeats_it(x, mode):
    expected = seeded(block)(x.requires_grad_())
    with mode():
        assert_same(seeded(block)(x), expected)
        assert not torch.equal(block(x), expected)


def test_checkpointing_rebuilds_the_same_mask(x):
    for reentrant in (False, True):
        y = seeded(checkpoint)(block, x.requires_grad_(), use_reentrant=reentrant)
        y.backward(x.detach())
        assert_same(x.grad, torch.autograd.grad(seeded(block)(x), x, x.detach())[0])
        x.grad = None


@pytest.mark.slow_unless("^(?!.*inductor-inference)")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["inductor", "fusedops"])
@pytest.mark.filterwarnings("ignore:fusedops fused nothing")
def test_compiled_calls_are_not_merged(x, mode, backend):
    torch.compiler.reset()
    compiled = seeded(torch.compile(lambda x: (block(x), block(x), torch.layer_norm(x, [32])), backend=backend))
    with mode():
        first, second, _ = compiled(x.requires_grad_())
        assert not torch.equal(first, second)
        assert_same(compiled(x)[0], first)


def test_a_rate_of_one_drops_everything(x):
    assert not fusedops.attention(x, x, x, dropout_p=1.0).any()
    assert_same(fusedops.add_rms_norm(x, 2 * x, None, dropout_p=1.0)[1], 2 * x)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_is_fresh():
    x, graph = random(2, 2, 60, 32, device="cuda", dtype=torch.float16), torch.cuda.CUDAGraph()
    calls = [
        partial(fusedops.attention, x, x, x, dropout_p=0.5),
        lambda: fusedops.add_rms_norm(x, x, None, dropout_p=0.5)[0],
    ]
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]
    graph.replay()
    before = [y.clone() for y in results]
    graph.replay()
    assert not any(map(torch.equal, results, before))
