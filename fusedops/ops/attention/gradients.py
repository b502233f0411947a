"""Attention's gradient. It saves the output and the log-sum-exp, and rebuilds the weights and dropout's mask."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.attention.calls import AttentionBackwardCall, AttentionCall
from fusedops.ops.gradient import Gradient, Tensors

ADDED_TO_SCORES = ("bias", "second_bias", "mask")


def _sum_over_queries(rows: Tensor, offsets: Tensor | None) -> Tensor:
    """Gives [batch, heads, 1, dim]."""
    if offsets is None:
        return rows.sum(2, keepdim=True)
    samples = offsets.shape[0] - 1
    owners = (torch.arange(rows.shape[0], device=rows.device)[:, None] >= offsets[1:]).sum(1)
    return rows.new_zeros(samples + 1, *rows.shape[1:]).index_add(0, owners, rows)[:samples, :, None]


def _of_sinks(call: AttentionCall, log_sums: Tensor, deltas: Tensor, d_lse: Tensor | None) -> Tensor:
    """A sink is a score like any other, whose value is zero."""
    largest, rest = (log_sums if call.query_offsets() is None else log_sums.transpose(0, 1)).unbind(-1)
    sinks: Any = call.sinks
    by_query = (sinks[:, None] - largest - rest).exp() * (-deltas if d_lse is None else d_lse - deltas)
    return torch.where(rest == -math.inf, 0, by_query).sum_to_size(len(sinks), 1)[:, 0]


class AttentionGradient(Gradient[AttentionCall], of=[AttentionCall]):
    understands = (
        *("q", "k", "v", "scale", "softcap", *ADDED_TO_SCORES, "empty_rows", "dropout_p", "seed"),
        *("lowest_offset", "highest_offset", "plan_bits", "plan_blocks", "causal", "window_left", "window_right"),
        *("offsets", "positions", "padded_length", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
        *("sinks", "seqused_k", "block_table", "alibi_slopes", "with_lse", "deterministic"),
    )
    takes_absent_gradients = True

    def forward(self, call: AttentionCall) -> tuple[Any, Tensors]:
        if call.block_table is not None and self.needs:
            raise NotImplementedError("attention_varlen has no gradient through block_table: call it under no_grad()")
        out, lse, log_sums = call.replace(with_log_sums=True).run()
        return (out, lse, None), {"out": out, "log_sums": log_sums, **call.tensors()}

    def backward(self, call: AttentionCall, saved: Tensors, *gradients: Any) -> Tensors:
        d_out, d_lse, _ = gradients
        d_out = torch.zeros_like(saved["out"]) if d_out is None else d_out
        biases = self.needs.intersection(ADDED_TO_SCORES)
        dq, dk, dv, d_scores, deltas = call.to(
            AttentionBackwardCall,
            d_out=d_out,
            out=saved["out"],
            log_sums=saved["log_sums"],
            d_lse=d_lse,
            for_biases=bool(biases),
            deterministic=call.deterministic or torch.are_deterministic_algorithms_enabled(),
        ).run()
        found = {"q": dq, "k": dk, "v": dv} | {name: d_scores.sum_to_size(saved[name].shape) for name in sorted(biases)}
        if "sinks" in self.needs:
            found["sinks"] = _of_sinks(call, saved["log_sums"], deltas, d_lse)
        if "empty_rows" in self.needs:
            of_empty = torch.where(saved["log_sums"][..., 1:] == -math.inf, d_out.float(), 0)
            by_head = _sum_over_queries(of_empty, call.query_offsets())
            found["empty_rows"] = by_head.unflatten(1, (call.k.shape[1], -1)).sum(2)
        return found
