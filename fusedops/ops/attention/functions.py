"""Flash attention, over a batch or over packed sequences."""

from torch import Tensor

from fusedops.ops.library import ops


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
) -> Tensor:
    """`softmax(scale * q @ k.mT + bias + mask) @ v`, without ever holding the scores.

    Args:
        q: `[batch, heads, queries, dim]`.
        k: `[batch, kv_heads, keys, dim]`, where `kv_heads` divides `heads`.
        v: Shaped like `k`.
        mask: Boolean (true attends) or additive. It broadcasts to `[batch, heads, queries, keys]`.
        scale: By default `1 / sqrt(dim)`.
        causal: Hide the keys after each query. The last query lines up with the last key.
        window_left: How many keys before its own a query sees, or -1 for all. Aligned like `causal`.
        window_right: The same for the keys after it.
        softcap: If not zero, each scaled score `s` becomes `softcap * tanh(s / softcap)` before the bias.
        dropout_p: The share of weights to drop, whatever a module's training mode is.
        bias: Additive. It broadcasts like `mask`, and apart from it.

    Returns:
        A tensor shaped like `q`, laid out so that `.transpose(1, 2)` is contiguous. A query with no key gives zeros.
    """
    return ops.attention.default(q, k, v, mask, scale, causal, window_left, window_right, softcap, dropout_p, bias)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    scale: float | None = None,
    causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    dropout_p: float = 0.0,
) -> Tensor:
    """`attention` within each of many sequences that lie end to end. The options are those of `attention`.

    Args:
        q: `[total_queries, heads, dim]`.
        k: `[total_keys, kv_heads, dim]`.
        v: Shaped like `k`.
        cu_seqlens_q: int32 `[sequences + 1]`, from 0. Each sequence owns the rows from its entry up to the next.
        cu_seqlens_k: The same for `k` and `v`.
        max_seqlen_q: At least the longest sequence's queries. Short sequences are faster under a bound of 512 or less.
        max_seqlen_k: The same for the keys.

    Returns:
        A contiguous tensor shaped like `q`. Rows past the last offset are zeros.
    """
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return ops.attention_varlen.default(q, k, v, *lengths, scale, causal, window_left, window_right, softcap, dropout_p)
