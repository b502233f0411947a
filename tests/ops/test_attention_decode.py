"""Attention with a few queries, which has kernels of its own."""

import math
from functools import partial

import pytest
import torch

import fusedops
from tests.accuracy import check_op
from tests.tensors import LAYOUTS, random

check = partial(check_op, "attention")


@pytest.mark.parametrize("dim", [8, 64, 72, 128, 192, 256])
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (8, 2), (13, 1)])
def test_groups_and_head_sizes(qkv, dim, heads, kv_heads):
    for queries, keys in [(1, 2), (1, 700), (3, 129), (8, 300)]:
        check(*qkv(queries, keys, dim, heads=heads, kv_heads=kv_heads), causal=True)


def test_lengths_either_side_of_every_chunk_and_split(qkv):
    for keys in [15, 16, 17, 31, 33, 127, 128, 129, 255, 257, 4095, 4097, 20000]:
        check(*qkv(1, keys, batch=1))
    for batch in (3, 8, 16):
        check(*qkv(2, 1000, batch=batch))
    check(*qkv(1, 5000, batch=70, heads=2))


@pytest.mark.parametrize("queries", [1, 4])
def test_masks_biases_windows_and_softcap(qkv, device, dtype, queries):
    inputs = qkv(queries, 1500, batch=3)
    mask = torch.rand(3, 1, queries, 1500, device=device) > 0.5
    mask[0, ..., 300:], mask[1, ..., :1001], mask[2] = False, False, False
    bias = random(4, queries, 1500, device=device, dtype=dtype)
    check(*inputs, mask)
    check(*inputs, mask[:, :, :1], causal=True, window_left=777)
    check(*inputs, mask ^ (bias > 0))
    check(*inputs, mask, bias=bias, softcap=1.5, scale=-0.3)
    check(*inputs, bias.mT.contiguous().mT, bias=bias[0].masked_fill(~mask[0, 0], -math.inf))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(qkv, layout):
    check(*map(LAYOUTS[layout], qkv(2, 90)))


def test_a_masked_key_is_never_read(qkv, device):
    q, k, v = qkv(1, 900)
    mask = torch.rand(2, 1, 1, 900, device=device) > 0.5
    spoiled = (x.masked_fill(~mask.mT, math.nan) for x in (k, v))
    assert torch.equal(fusedops.attention(q, *spoiled, mask), check(q, k, v, mask))


def test_nan_and_infinity_come_out_as_in_eager(qkv):
    q, k, v = qkv(1, 600)
    k[0, 0, 411, 3], v[1, 1, 20, 5], v[1, 0, 599, 7] = math.nan, math.inf, math.nan
    check(q * 0.1, k, v)


@pytest.mark.gpu
def test_a_cuda_graph_replays_as_the_cache_fills():
    q, k, v = (
        random(2, heads, n, 64, device="cuda", dtype=torch.float16) for heads, n in [(8, 1), (2, 4096), (2, 4096)]
    )
    mask, graph = torch.ones(2, 1, 1, 4096, dtype=torch.bool, device="cuda"), torch.cuda.CUDAGraph()
    fusedops.attention(q, k, v, mask)
    with torch.cuda.graph(graph):
        out = fusedops.attention(q, k, v, mask)
    for length in (1, 200, 4096):
        mask.copy_(torch.arange(4096, device="cuda") < length)
        graph.replay()
        assert torch.equal(out, check(q, k, v, mask))
