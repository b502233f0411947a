"""flash-attn 2's functions, with their own names, arguments and layouts. docs/ops.md lists the limits."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.attention.calls import AppendCall
from fusedops.ops.attention.functions import attention_with_extras, named_lengths

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

Window = tuple[int, int]
_append = AppendCall.overload


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `[batch, tokens, heads, dim]`."""
    _require_axes("flash_attn_func", "batch, tokens, heads, dim", q=q, k=k, v=v)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    out, lse = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *options)
    return (out.transpose(1, 2), lse, q.new_empty(0)) if return_attn_probs else out.transpose(1, 2)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func`, with k and v as `[batch, tokens, 2, heads, dim]`."""
    k, v = _unpacked("flash_attn_kvpacked_func", "batch, tokens", kv=kv)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_func`, with q, k and v as `[batch, tokens, 3, heads, dim]`."""
    q, k, v = _unpacked("flash_attn_qkvpacked_func", "batch, tokens", qkv=qkv)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within each of many sequences that lie end to end in `[tokens, heads, dim]`."""
    lengths = named_lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        lengths |= {"block_table": block_table, "seqused_k": cu_seqlens_k.diff()}
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    out, lse = _attend(q, k, v, *options, **lengths)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    """`flash_attn_varlen_func`, with k and v as `[tokens, 2, heads, dim]`."""
    k, v = _unpacked("flash_attn_varlen_kvpacked_func", "tokens", kv=kv)
    return flash_attn_varlen_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    """`flash_attn_varlen_func`, with q, k and v as `[tokens, 3, heads, dim]`."""
    q, k, v = _unpacked("flash_attn_varlen_qkvpacked_func", "tokens", qkv=qkv)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, if they are given, and attends to the caches."""
    name = "flash_attn_with_kvcache"
    _require_axes(name, "batch, tokens, heads, dim", q=q, k_cache=k_cache, v_cache=v_cache)
    if cache_leftpad is not None:
        raise NotImplementedError(f"{name}: cache_leftpad is not supported: use fusedops.attention with a mask")
    if num_splits != 0:
        raise NotImplementedError(f"{name}: num_splits is not supported: leave it at 0, and the kernel chooses")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError(f"{name}: new keys need k, v and cache_seqlens")
    if k is None and (rotary_cos is not None or rotary_sin is not None):
        raise ValueError(f"{name}: rotary_cos and rotary_sin need k and v")

    batch, queries = q.shape[:2]
    numbers = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    table = _table(numbers[:-1], len(k_cache), cache_batch_idx, block_table)
    capacity = table.shape[-1] * k_cache.shape[1]
    lengths = capacity if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        if not 0 <= lengths <= capacity - (0 if k is None else k.shape[1]):
            raise ValueError(f"{name}: cache_seqlens is {lengths}, but the cache has room for {capacity} keys in all")
        lengths = numbers.new_full((batch,), lengths)
    if k is not None:
        advance = causal or tuple(window_size) != (-1, -1)
        rotation = rotary_cos, rotary_sin, rotary_interleaved, advance
        rotated, lengths = _append(q, k, v, k_cache, v_cache, lengths, table, *rotation)
        q = q if rotary_cos is None else rotated

    starts = numbers if queries == 1 else numbers * queries
    pages: dict[str, Any] = {"seqused_k": lengths, "block_table": table}
    pages |= named_lengths(starts, starts, queries, capacity)
    options = 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, return_softmax_lse
    out, lse = _attend(q.flatten(0, 1), k_cache, v_cache, *options, **pages)
    out = out.unflatten(0, (batch, queries))
    return (out, lse.unflatten(1, (batch, queries)).transpose(0, 1).contiguous()) if return_softmax_lse else out


def _table(samples: Tensor, cache_rows: int, cache_batch_idx: Tensor | None, block_table: Tensor | None) -> Tensor:
    """A cache without pages has one long page for each sequence."""
    name = "flash_attn_with_kvcache"
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError(f"{name}: block_table and cache_batch_idx cannot both be given")
    if block_table is not None:
        return block_table
    if cache_batch_idx is None and cache_rows < len(samples):
        raise ValueError(f"{name}: k_cache has {cache_rows} rows, but q's batch is {len(samples)}")
    return (samples if cache_batch_idx is None else cache_batch_idx).unsqueeze(-1)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    with_lse: bool,
    **lengths: Any,
) -> tuple[Tensor, Any]:
    """As in flash-attn, the slopes get no gradient, and a query with no key has a log-sum-exp of plus infinity."""
    if with_lse and dropout_p:
        raise NotImplementedError("flash_attn: return_attn_probs is not supported with dropout_p: no weights are kept")
    slopes = None if alibi_slopes is None else alibi_slopes.detach()
    extras: dict[str, Any] = {"alibi_slopes": slopes, "deterministic": deterministic, "with_lse": with_lse}
    left, right = window_size
    out, lse = attention_with_extras(q, k, v, scale, causal, left, right, softcap, dropout_p, **extras, **lengths)
    return out, lse.nan_to_num(math.nan, math.inf, math.inf) if with_lse else None


def _require_axes(function: str, axes: str, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.dim() != axes.count(",") + 1:
            raise ValueError(f"{function}: {name} has shape {list(x.shape)}, but must be [{axes}]")


def _unpacked(function: str, leading_axes: str, **packed: Tensor) -> tuple[Tensor, ...]:
    """The argument's name has a letter for each tensor in it."""
    [(name, x)] = packed.items()
    axes = f"{leading_axes}, {len(name)}, heads, dim"
    if x.dim() != axes.count(",") + 1 or x.shape[-3] != len(name):
        raise ValueError(f"{function}: {name} has shape {list(x.shape)}, but must be [{axes}]")
    return x.unbind(-3)
