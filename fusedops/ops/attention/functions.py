"""Flash attention, over a batch or over packed sequences."""

from typing import Any

from torch import Tensor

from fusedops.ops.attention.calls import DifferentiableAttentionCall
from fusedops.ops.library import ops

_with_extras = DifferentiableAttentionCall.overload


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * q @ k.mT + bias + mask) @ v`, without ever holding the scores.

    Args:
        q: `[batch, heads, queries, dim]`.
        k: `[batch, kv_heads, keys, dim]`, where `kv_heads` divides `heads`.
        v: Shaped like `k`, but its head size may differ.
        mask: Boolean (true attends) or additive. It broadcasts to `[batch, heads, queries, keys]`.
        scale: By default `1 / sqrt(dim)`.
        causal: Hide the keys after each query. The last query lines up with the last key.
        window_left: How many keys before its own a query sees, or -1 for all. Aligned like `causal`.
        window_right: The same for the keys after it.
        softcap: If not zero, each scaled score `s` becomes `softcap * tanh(s / softcap)` before the bias.
        dropout_p: The share of weights to drop, whatever a module's training mode is.
        bias: Additive. It broadcasts like `mask`, and apart from it.
        sinks: `[heads]`: one more score in each row's softmax, whose value is zero.
        return_lse: Also return each row's log-sum-exp, sink included, as `[batch, heads, queries]` in float32.

    Returns:
        `[batch, heads, queries, v's dim]`, laid out so that `.transpose(1, 2)` is contiguous. A query with no key gives
        zeros, and without a sink a log-sum-exp of `-inf`.
    """
    options = scale, causal, window_left, window_right, softcap, dropout_p
    if return_lse:
        return attention_with_extras(q, k, v, *options, mask=mask, bias=bias, sinks=sinks, with_lse=True)
    return ops.attention.default(q, k, v, mask, *options, bias, sinks)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    scale: float | None = None,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` within each of many sequences that lie end to end. The options are those of `attention`.

    Args:
        q: `[total_queries, heads, dim]`.
        k: `[total_keys, kv_heads, dim]`, or with a block table `[pages, page_size, kv_heads, dim]`.
        v: Shaped like `k`, but its head size may differ.
        cu_seqlens_q: int32 `[sequences + 1]`, from 0. Each sequence owns the rows from its entry up to the next.
        cu_seqlens_k: The same for `k` and `v`. With a block table it is not read, and may be None.
        max_seqlen_q: At least the longest sequence's queries. Short sequences are faster under a bound of 512 or less.
        max_seqlen_k: The same for the keys.
        seqused_k: int32 `[sequences]`. Only the first so many of each sequence's keys count.
        block_table: int32 `[sequences, pages of each]`, which lists each sequence's pages in order. It needs
            `seqused_k`, and a page size that is a multiple of 16. There is no gradient through it.
        return_lse: Also return the log-sum-exp, as `[heads, total_queries]` in float32.

    Returns:
        `[total_queries, heads, v's dim]`, contiguous. Rows past the last offset are zeros.
    """
    if cu_seqlens_k is None and block_table is None:
        raise ValueError("attention_varlen: cu_seqlens_k is None, which needs a block_table")
    lengths = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = scale, causal, window_left, window_right, softcap, dropout_p
    if return_lse:
        extras: dict[str, Any] = {"sinks": sinks, "seqused_k": seqused_k, "block_table": block_table, "with_lse": True}
        return attention_with_extras(q, k, v, *options, **(named_lengths(*lengths) | extras))
    return ops.attention_varlen.default(q, k, v, *lengths, *options, sinks, seqused_k, block_table)


def named_lengths(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int) -> dict[str, Any]:
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return offsets | {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}


def attention_with_extras(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window_left: int,
    window_right: int,
    softcap: float,
    dropout_p: float,
    **extras: Any,
) -> tuple[Tensor, Any]:
    """`extras` are any other of `AttentionArguments`. Gives the result, and the log-sum-exp or None."""
    band = {"causal": causal, "window_left": window_left, "window_right": window_right}
    return _with_extras(q, k, v, scale, softcap, dropout_p=dropout_p, **band, **extras)
