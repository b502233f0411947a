"""Random inputs, and the awkward layouts that they can have."""

import itertools
import math

import pytest
import torch

from fusedops import _native


def random(*shape, device, dtype, scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def _off_alignment(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _sliced(x):
    return x.new_empty(*x.shape[:-1], 3 * x.shape[-1]).narrow(-1, x.shape[-1], x.shape[-1]).copy_(x)


def _transposed(first, second):
    return lambda x: x.transpose(first, second).contiguous().transpose(first, second) if x.dim() >= -first else x


LAYOUTS = {
    "dense": lambda x: x,
    "sliced": _sliced,
    "off alignment": _off_alignment,
    "every other": lambda x: torch.stack([x, x], -1)[..., 0],
    "last axes swapped": _transposed(-2, -1),
    "middle axes swapped": _transposed(-3, -2),
    "stride 0": lambda x: x[:1].expand_as(x),
}


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(lengths, page_size, shapes, device, dtype, spare_pages=1):
    """A pool for each shape of a token, and a table. Pages are shuffled, and all that is unused holds NaN or -1."""
    counts = [-(-length // page_size) for length in lengths]
    order = torch.randperm(sum(counts) + 2)
    table = torch.full((len(lengths), max(counts, default=0) + spare_pages), -1, dtype=torch.int32)
    used = torch.zeros(len(order), page_size, dtype=torch.bool)
    for row, length, pages in zip(table, lengths, order.split([*counts, 2]), strict=False):
        row[: len(pages)] = pages
        used[pages] = torch.arange(len(pages) * page_size).view(-1, page_size) < length
    pools = (random(*used.shape, *shape, device=device, dtype=dtype) for shape in shapes)
    return *(pool.masked_fill(~used.to(device)[..., None, None], math.nan) for pool in pools), table.to(device)


def kernels_of(function, *args, **options):
    """The names of those that the call launches on the GPU."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function(*args, **options)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]


def runs_attention(device, dtype):
    return device == "cpu" or not _native.Card.of_device(0).attention_obstacle(str(dtype).removeprefix("torch."))


def need_attention(device, dtype):
    if not runs_attention(device, dtype):
        pytest.skip(f"this card has no {dtype} attention")


def need_experts(device, dtype):
    if device != "cpu" and _native.Card.of_device(0).experts_obstacle(str(dtype).removeprefix("torch.")):
        pytest.skip(f"this card has no {dtype} experts")
