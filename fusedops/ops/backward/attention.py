"""Attention's gradient. It saves the output and the log-sum-exp, and rebuilds the weights and dropout's mask."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.ops.attention import empty_heads, empty_packed
from fusedops.ops.backward.autograd import draw_seed, first_derivative, gradient_of, twin_of
from fusedops.ops.registry import fake, ops


class Call(NamedTuple):
    """The arguments of `_attention_forward`, with the tensors first."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Any = None
    mask: Any = None
    empty_rows: Any = None
    plan_bits: Any = None
    plan_blocks: Any = None
    query_offsets: Any = None
    key_offsets: Any = None
    positions: Any = None
    seed: Any = None
    max_queries: int = 0
    max_keys: int = 0
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    lowest_offset: int | None = None
    highest_offset: int | None = None
    scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0


TENSORS = Call._fields.index("max_queries")


def _sum_over_queries(rows: Tensor, call: Call) -> Tensor:
    """Gives [batch, heads, 1, dim]."""
    if call.query_offsets is None:
        return rows.sum(2, keepdim=True)
    samples = call.query_offsets.shape[0] - 1
    owners = (torch.arange(rows.shape[0], device=rows.device)[:, None] >= call.query_offsets[1:]).sum(1)
    return rows.new_zeros(samples + 1, *rows.shape[1:]).index_add(0, owners, rows)[:samples, :, None]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        out, log_sums = ops._attention_forward.default(*call)
        ctx.save_for_backward(out, log_sums, *call[:TENSORS])
        ctx.options = call[TENSORS:]
        return out

    @staticmethod
    @first_derivative
    def backward(ctx: Any, saved: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sums, *tensors = saved
        call, needs = Call(*tensors, *ctx.options), Call(*ctx.needs_input_grad)
        *gradients, d_scores = ops._attention_backward.default(
            d_out, out, log_sums, needs.bias or needs.mask, torch.are_deterministic_algorithms_enabled(), *call
        )
        for bias, needed in ((call.bias, needs.bias), (call.mask, needs.mask)):
            gradients.append(d_scores.sum_to_size(bias.shape) if needed else None)
        if needs.empty_rows:
            of_empty = torch.where(log_sums[..., 1:] == -math.inf, d_out.float(), 0)
            gradients.append(_sum_over_queries(of_empty, call).unflatten(1, (call.k.shape[1], -1)).sum(2))
        return tuple(gradients)


def _attend(names: str, values: tuple[Any, ...]) -> Tensor:
    """`names` are the fields of `Call` that an op's arguments go to. Those at the end may be left out."""
    call = Call(**dict(zip(names.split(), values, strict=False)))
    return Attention.apply(*(call._replace(seed=draw_seed(call.q, call.dropout_p)) if call.seed is None else call))


@gradient_of("attention")
def _dense(*args: Any) -> Tensor:
    return _attend("q k v mask scale causal window_left window_right softcap dropout_p bias", args)


@gradient_of("attention_varlen")
def _varlen(*args: Any) -> Tensor:
    options = "scale causal window_left window_right softcap dropout_p"
    return _attend(f"q k v query_offsets key_offsets max_queries max_keys {options}", args)


_SCORES = "scale softcap lowest_offset highest_offset plan_bits plan_blocks bias mask"


@twin_of("_attention")
def train_attention(*args: Any) -> Tensor:
    return _attend(f"q k v {_SCORES} empty_rows dropout_p seed", args)


@twin_of("_packed_attention")
def train_packed_attention(*args: Any) -> Tensor:
    return _attend(f"q k v query_offsets positions max_queries {_SCORES} dropout_p seed empty_rows", args)


def _empty_like(x: Tensor, call: Call) -> Tensor:
    return empty_heads(x) if call.query_offsets is None else empty_packed(x)


@fake("_attention_forward")
def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    return _empty_like(call.q, call), call.q.new_empty((*call.q.shape[:-1], 2), dtype=torch.float32)


@fake("_attention_backward")
def _backward(_d_out: Tensor, _out: Tensor, _sums: Tensor, for_biases: bool, _ordered: bool, *args: Any) -> Any:
    call = Call(*args)
    if call.query_offsets is None:
        scores = (*call.q.shape[:3], call.k.shape[2])
    else:
        scores = (call.query_offsets.shape[0] - 1, call.q.shape[1], call.max_queries, call.max_queries)
    d_scores = call.q.new_empty(scores if for_biases else (0,), dtype=torch.float32)
    return *(_empty_like(x, call) for x in call[:3]), d_scores
