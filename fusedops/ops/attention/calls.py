"""Attention's ops. csrc/ops/attention_arguments.h says what each argument means."""

from typing import Any

import torch
from torch import Tensor

from fusedops.internals.dispatch import new_dynamic_size
from fusedops.ops.call import Call, Operand
from fusedops.ops.gradient import draw_seed
from fusedops.ops.library import native
from fusedops.ops.traits import Lowering, Way, along, lower_precision


def empty_like_heads(x: Tensor, dim: int, is_packed: bool) -> Tensor:
    """The heads of one token lie side by side, which is how a linear reads them."""
    if is_packed:
        return x.new_empty(*x.shape[:-1], dim)
    if x.dim() != 4:
        raise ValueError(f"attention: q has shape {list(x.shape)}, but must be [batch, heads, tokens, dim]")
    batch, heads, tokens, _ = x.shape
    return x.new_empty(batch, tokens, heads, dim).transpose(1, 2)


class CommonArguments(Call):
    q: Operand
    k: Operand
    v: Operand
    scale: float | None = None
    softcap: float = 0.0
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    dropout_p: float = 0.0
    sinks: Operand | None = None


class AttentionArguments(CommonArguments):
    lowest_offset: int | None = None
    highest_offset: int | None = None
    plan_bits: Operand | None = None
    plan_blocks: Operand | None = None
    bias: Operand | None = None
    second_bias: Operand | None = None
    mask: Operand | None = None
    empty_rows: Operand | None = None
    seed: Operand | None = None
    offsets: Operand | None = None
    positions: Operand | None = None
    padded_length: int = 0
    cu_seqlens_q: Operand | None = None
    cu_seqlens_k: Operand | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    seqused_k: Operand | None = None
    block_table: Operand | None = None
    alibi_slopes: Operand | None = None
    with_lse: bool = False
    with_log_sums: bool = False
    deterministic: bool = False

    lowering = Lowering.ANY_STRIDES

    def query_offsets(self) -> Operand | None:
        """None unless the tensors are packed."""
        return self.cu_seqlens_q if self.offsets is None else self.offsets

    def empty_like(self, x: Tensor, dim: int) -> Tensor:
        return empty_like_heads(x, dim, self.query_offsets() is not None)

    def lse_shape(self) -> tuple[int, ...]:
        return self.q.shape[:-1] if self.query_offsets() is None else (self.q.shape[1], self.q.shape[0])

    def floats(self, shape: tuple[int, ...]) -> Tensor:
        return self.q.new_empty(shape, dtype=torch.float32)


class AttentionCall(AttentionArguments, op="_flash_attention"):
    """The one op behind every attention. It gives the result, and `lse` and `log_sums` or None."""

    def fake(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        lse = self.floats(self.lse_shape()) if self.with_lse else None
        log_sums = self.floats((*self.q.shape[:-1], 2)) if self.with_log_sums else None
        return self.empty_like(self.q, self.v.shape[-1]), lse, log_sums


class AttentionBackwardCall(AttentionArguments, op="_flash_attention_backward"):
    """Gives dq, dk and dv, with `for_biases` the scores' gradient, and with sinks each query's `out . d_out`."""

    d_out: Operand
    out: Operand
    log_sums: Operand
    d_lse: Operand | None = None
    for_biases: bool

    def fake(self) -> tuple[Tensor, ...]:
        if (offsets := self.query_offsets()) is None:
            scores = (*self.q.shape[:3], self.k.shape[2])
        else:
            scores = (offsets.shape[0] - 1, self.q.shape[1], self.padded_length, self.padded_length)
        d_scores = self.floats(scores if self.for_biases else (0,))
        deltas = self.floats((0,) if self.sinks is None else self.lse_shape())
        return *(self.empty_like(x, x.shape[-1]) for x in (self.q, self.k, self.v)), d_scores, deltas


# What is added to the scores is exponentiated, so it needs absolute precision. Near 1,000, bf16 has steps of 4.
AUTOCAST = lower_precision(keep=("mask", "bias", "second_bias", "sinks", "alibi_slopes", "empty_rows"))


class DifferentiableAttentionCall(AttentionArguments, op="_differentiable_attention"):
    """For the functions that need more than a public op has. It gives the result, and `lse` or None."""

    autocast = AUTOCAST

    def fake(self) -> tuple[Tensor, Tensor | None]:
        return self.to(AttentionCall).fake()[:2]

    def with_gradient(self) -> tuple[Tensor, Tensor | None]:
        seed = draw_seed(self.q, self.dropout_p) if self.seed is None else self.seed
        return self.to(AttentionCall, seed=seed).with_gradient()[:2]


class PublicAttention(CommonArguments):
    autocast = AUTOCAST

    def fake(self) -> Tensor:
        return self.to(AttentionCall).fake()[0]

    def with_gradient(self) -> Tensor:
        return self.to(AttentionCall, seed=draw_seed(self.q, self.dropout_p)).with_gradient()[0]


BY_HEAD = ("q", "k", "v", "mask", "bias")


class DenseAttentionCall(PublicAttention, op="attention"):
    mask: Operand | None = None
    bias: Operand | None = None

    sharding = (Way(dict.fromkeys(BY_HEAD, -3) | {"sinks": -1}, -3), *along(BY_HEAD, -4))


class VarlenAttentionCall(PublicAttention, op="attention_varlen"):
    cu_seqlens_q: Operand
    cu_seqlens_k: Operand
    max_seqlen_q: int
    max_seqlen_k: int
    seqused_k: Operand | None = None
    block_table: Operand | None = None

    sharding = (Way({"q": -2, "k": -2, "v": -2, "sinks": -1}, -2),)


class AppendCall(Call, op="_attention_append"):
    """Writes k and v into a paged cache, at `lengths`. Gives q rotated if there are tables, and the new lengths."""

    q: Operand
    k: Operand
    v: Operand
    k_cache: Operand
    v_cache: Operand
    lengths: Operand
    table: Operand
    cos: Operand | None = None
    sin: Operand | None = None
    interleaved: bool = False
    queries_advance: bool = True

    def fake(self) -> tuple[Tensor, Tensor]:
        return self.q.new_empty((0,) if self.cos is None else self.q.shape), self.lengths.new_empty(self.q.shape[0])


def _empty_plan(mask: Tensor, queries: Any) -> tuple[Tensor, Tensor]:
    batch, heads, _, keys = mask.shape
    across = (keys + native.PLAN_BLOCK_KEYS - 1) // native.PLAN_BLOCK_KEYS
    down = (queries + native.PLAN_BLOCK_QUERIES - 1) // native.PLAN_BLOCK_QUERIES
    bits = mask.new_empty((batch, heads, queries, across * native.PLAN_BLOCK_WORDS), dtype=torch.int32)
    return bits, mask.new_empty(batch * heads * down * across * native.PLAN_BLOCK_BYTES, dtype=torch.uint8)


class PlanCall(Call, op="_attention_plan"):
    """Gives `plan_bits` and `plan_blocks` for a boolean mask."""

    mask: Operand

    def fake(self) -> tuple[Tensor, Tensor]:
        return _empty_plan(self.mask, self.mask.shape[2])


class PackedPlanCall(Call, op="_packed_attention_plan"):
    """The same over packed rows. The mask and the band are read at each row's position in the padded batch."""

    mask: Operand
    offsets: Operand
    positions: Operand
    lowest_offset: int | None = None
    highest_offset: int | None = None

    def fake(self) -> tuple[Tensor, Tensor]:
        has_band = self.lowest_offset is not None or self.highest_offset is not None
        return _empty_plan(self.mask, self.mask.shape[3 if has_band else 2])


class KeptRowsCall(Call, op="_attention_kept_rows"):
    """Gives each kept row's sample and position, each token's row, and `offsets`. A GPU makes the host wait."""

    kept: Operand
    least_tokens: int = 0  # with fewer, all are kept and there is no wait

    lowering = Lowering.NO_CUDA_GRAPH

    def fake(self) -> tuple[Tensor, ...]:
        count, new = new_dynamic_size(), self.kept.new_empty
        tables = (new(shape, dtype=torch.int64) for shape in (count, count, self.kept.shape))
        return *tables, new(self.kept.shape[0] + 1, dtype=torch.int32)
