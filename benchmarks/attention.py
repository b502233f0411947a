"""Attention's cases."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedops
from benchmarks.case import Case, Function, inductor
from benchmarks.workloads import ragged_lengths


def sdpa(backend: SDPBackend, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def dense_attention(gpu: bool, backends: dict[str, SDPBackend], dtype: torch.dtype | None = None) -> Iterator[Case]:
    tokens, width, lengths = (16384, 2048, (512, 2048, 8192)) if gpu else (2048, 512, (256, 1024))
    for dim, length, causal in itertools.product((64, 128), lengths[:2] if dtype else lengths, (False, True)):
        yield Case(
            f"head {dim}, length {length}" + ", causal" * causal,
            3 * [(tokens // length, width // dim, length, dim)],
            partial(fusedops.attention, causal=causal),
            partial(sdpa, SDPBackend.MATH, causal),
            {name: partial(sdpa, backend, causal) for name, backend in backends.items()},
            operations=4 * tokens * length * width / (1 + causal),
            dtype=dtype,
            sample=lambda x: x[-1:, -2:],
        )


def attention(gpu: bool) -> Iterator[Case]:
    cudnn = {"cuDNN": SDPBackend.CUDNN_ATTENTION} if gpu else {}
    return dense_attention(gpu, cudnn | {"PyTorch flash": SDPBackend.FLASH_ATTENTION})


def attention_cpu_bf16(gpu: bool) -> Iterator[Case]:
    """On a processor's bf16 products, if it has them."""
    return iter(()) if gpu else dense_attention(gpu, {"PyTorch flash": SDPBackend.FLASH_ATTENTION}, torch.bfloat16)


def attention_backward(gpu: bool) -> Iterator[Case]:
    for case in attention(gpu):
        yield replace(case, shapes=[*case.shapes, case.shapes[0]], operations=2.5 * case.operations, backward=True)


def attention_mask(gpu: bool) -> Iterator[Case]:
    """A causal mask as a dense boolean tensor, which each call has to read."""
    for case in attention(gpu):
        if case.name.endswith("causal"):
            length = case.shapes[0][2]
            mask = torch.ones(length, length, dtype=torch.bool, device="cuda" if gpu else "cpu").tril()
            peers: dict[str, Function] = {"PyTorch": partial(F.scaled_dot_product_attention, attn_mask=mask)}
            yield replace(
                case, ours=partial(fusedops.attention, mask=mask), peers=peers, yardsticks={"causal=True": case.ours}
            )


def attention_short(gpu: bool) -> Iterator[Case]:
    """Sentences, as an embedding model gets them."""
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "PyTorch flash": SDPBackend.FLASH_ATTENTION}
    for dim, length in itertools.product((32, 64), (16, 32, 64, 128)) if gpu else ():
        yield Case(
            f"head {dim}, length {length}",
            3 * [(32768 // length, 12, length, dim)],
            fusedops.attention,
            partial(sdpa, SDPBackend.MATH, False),
            {name: partial(sdpa, backend, False) for name, backend in backends.items()},
            operations=4 * 32768 * length * 12 * dim,
            sample=lambda x: x[-8:],
        )


def attention_fp32(gpu: bool) -> Iterator[Case]:
    if gpu:
        yield from dense_attention(gpu, {"PyTorch": SDPBackend.EFFICIENT_ATTENTION}, torch.float32)


def varlen(gpu: bool) -> Iterator[Case]:
    if not gpu:
        return
    from torch.nn.attention.varlen import varlen_attn

    generator = torch.Generator().manual_seed(0)
    torch.randint(1000, 20000, (64, 512), generator=generator)  # so that the lengths are bert-64x512-ragged's
    batches = {
        "64 ragged": ragged_lengths(64, 512, generator).tolist(),
        "1024 ragged": ragged_lengths(1024, 64, generator).tolist(),
        "one of 8192, 256 of 16": [8192] + [16] * 256,
    }

    def one_by_one(lengths: list[int], *tensors: Tensor) -> Tensor:
        pieces = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in tensors), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*piece) for piece in pieces], 2)[0].transpose(0, 1)

    def packed(function: Function, lengths: list[int]) -> Function:
        ends = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
        return lambda q, k, v: function(q, k, v, ends, ends, max(lengths), max(lengths))

    for name, lengths in batches.items():
        yield Case(
            f"{name} ({sum(lengths)} tokens)",
            3 * [(sum(lengths), 12, 64)],
            packed(fusedops.attention_varlen, lengths),
            partial(one_by_one, lengths),
            {"varlen_attn": packed(varlen_attn, lengths)},
            operations=4 * 768 * sum(length**2 for length in lengths),
            sample=lambda x: x[:, :2],
        )


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf)
    return torch.cat([scores, sinks[:, None, None].expand_as(q[..., :1])], -1).softmax(-1)[..., :-1] @ v


def attention_sinks(gpu: bool) -> Iterator[Case]:
    """With sinks, beside the same call without them, and with the log-sum-exp instead."""
    causal = partial(fusedops.attention, causal=True)
    for dim in (64, 128) if gpu else ():
        yield Case(
            f"head {dim}, length 2048, causal",
            [*3 * [(8, 2048 // dim, 2048, dim)], (2048 // dim,)],
            lambda q, k, v, sinks: causal(q, k, v, sinks=sinks),
            _with_sinks,
            {},
            {"plain": lambda q, k, v, _: causal(q, k, v), "lse": lambda q, k, v, _: causal(q, k, v, return_lse=True)},
            operations=2 * 16384 * 2048 * 2048,
            sample=lambda x: x[-1:, -2:] if x.dim() > 1 else x[-2:],
        )


def attention_heads(gpu: bool) -> Iterator[Case]:
    """DeepSeek's heads and Gemma 4's."""
    sizes = [(192, 128, 2048, True), (192, 128, 2048, False), (192, 128, 8192, True), (512, 512, 2048, True)]
    for dim, value_dim, length, causal in sizes if gpu else ():
        name, backend = (
            ("cuDNN", SDPBackend.CUDNN_ATTENTION) if dim < 256 else ("PyTorch", SDPBackend.EFFICIENT_ATTENTION)
        )
        shapes = [(16384 // length, 16, length, size) for size in (dim, dim, value_dim, value_dim)]
        case = Case(
            f"head {dim} by {value_dim}, length {length}" + ", causal" * causal,
            shapes[:3],
            partial(fusedops.attention, causal=causal),
            partial(sdpa, SDPBackend.MATH, causal),
            {name: partial(sdpa, backend, causal)},
            operations=2 * 16384 * length * 16 * (dim + value_dim) / (1 + causal),
            sample=lambda x: x[-1:, -2:],
        )
        yield case
        if length == 2048 and causal:
            yield replace(
                case, name=f"{case.name}, backward", shapes=shapes, operations=2.5 * case.operations, backward=True
            )


def _paged_case(queries: int, keys: Tensor, capacity: int, heads: int, kv_heads: int, dim: int, page: int) -> Case:
    """The pages are shuffled. The yardstick reads the same pool as one slot of `capacity` keys for each sequence."""
    count, used = len(keys), keys.int().cuda()
    numbers = torch.arange(count + 1, dtype=torch.int32, device="cuda")
    table = (
        torch.randperm(count * capacity // page, generator=torch.Generator().manual_seed(0))
        .int()
        .cuda()
        .view(count, -1)
    )
    lengths = numbers * queries, numbers * capacity, queries, capacity

    def attend(q: Tensor, k: Tensor, v: Tensor, **pages: Any) -> Any:
        return fusedops.attention_varlen(q, k, v, *lengths, causal=True, seqused_k=used, **pages)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def of(index: int, length: int) -> Tensor:
            own = q.split(queries)[index], *(x[table[index]].flatten(0, 1)[:length] for x in (k, v))
            query, key, value = (x.transpose(0, 1)[None] for x in own)
            out = F.scaled_dot_product_attention(query, key, value, is_causal=queries > 1, enable_gqa=True)
            return out[0].transpose(0, 1)

        return torch.cat([of(*each) for each in enumerate(keys.tolist())])

    return Case(
        f"{count} x {queries} queries, head {dim}, pages of {page}",
        [(count * queries, heads, dim), *2 * [(table.numel(), page, kv_heads, dim)]],
        partial(attend, block_table=table),
        plain,
        {},
        {"no pages": lambda q, k, v: attend(q, k.flatten(0, 1), v.flatten(0, 1))},
        operations=4 * int(keys.sum()) * (queries + 1) / 2 * heads * dim,
        bytes_read=4 * int(keys.sum()) * kv_heads * dim,
    )


def attention_pages(gpu: bool) -> Iterator[Case]:
    """Prompts of 2,048 tokens, and a step of decoding on 1,000 to 3,000 keys."""
    ragged = torch.randint(1000, 3000, (64,), generator=torch.Generator().manual_seed(0))
    for dim, page in itertools.product((64, 128), (256, 16)) if gpu else ():
        yield _paged_case(2048, torch.full((8,), 2048), 2048, 2048 // dim, 512 // dim, dim, page)
        yield _paged_case(1, ragged, 3072, 32, 8, dim, page)


def attention_flex(gpu: bool) -> Iterator[Case]:
    """One compiled `flex_attention` call, under each backend. Ours also builds its plan."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    rules: dict[str, Function] = {
        "causal": lambda b, h, q, k: q >= k,
        "window of 256": lambda b, h, q, k: (q >= k) & (q - k < 256),
        "documents of 300": lambda b, h, q, k: (q >= k) & (q // 300 == k // 300),
    }
    for (name, rule), length in zip(rules.items(), (2048, 4096, 4096), strict=True) if gpu else ():
        places = torch.arange(length, device="cuda")
        shown, blocks = rule(0, 0, places[:, None], places), create_block_mask(rule, None, None, length, length)
        call = partial(flex_attention, block_mask=blocks)
        yield Case(
            f"head 128, length {length}, {name}",
            3 * [(16384 // length, 16, length, 128)],
            torch.compile(lambda *qkv: call(*qkv), backend="fusedops", dynamic=False),  # noqa: B023
            partial(F.scaled_dot_product_attention, attn_mask=shown),
            {"Inductor": inductor(call)},
            operations=4 * 16384 // length * int(shown.sum()) * 2048,
            sample=lambda x: x[-1:, -2:],
        )


SUITES = (
    *(attention, attention_mask, attention_short, attention_backward, attention_fp32, varlen),
    *(attention_sinks, attention_heads, attention_pages, attention_flex, attention_cpu_bf16),
)
