import pytest
import torch

from tests.tensors import need_attention, offsets, random

FP16 = pytest.param(torch.float16, marks=pytest.mark.slow_unless("cuda"))  # on a CPU only its conversions differ


@pytest.fixture(params=[torch.float32, torch.bfloat16, FP16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def qkv(device, dtype):
    need_attention(device, dtype)

    def make(queries=113, keys=203, dim=64, batch=2, heads=4, kv_heads=2, value_dim=None):
        shapes = [(heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)]
        return [random(batch, *shape, device=device, dtype=dtype) for shape in shapes]

    return make


@pytest.fixture(params=[0, pytest.param(1000, marks=pytest.mark.gpu)], ids=["tight", "loose"])
def packed(request, device, dtype):
    """A loose bound on the lengths keeps short sequences on the kernel for long ones."""
    need_attention(device, dtype)
    if request.param and device == "cpu":
        pytest.skip("the CPU has one kernel for all lengths")

    def make(query_lengths, key_lengths=None, dim=64, heads=4, kv_heads=2, spare=0, value_dim=None):
        key_lengths = key_lengths or query_lengths
        shapes = [(sum(query_lengths) + spare, heads)] + 2 * [(sum(key_lengths) + spare, kv_heads)]
        dims = dim, dim, value_dim or dim
        tensors = [random(*shape, size, device=device, dtype=dtype) for shape, size in zip(shapes, dims, strict=True)]
        lengths = query_lengths, key_lengths
        bounds = (max([request.param, *each]) for each in lengths)
        return [*tensors, *(offsets(each, device) for each in lengths), *bounds]

    return make
