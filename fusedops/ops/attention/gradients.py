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


class AttentionGradient(Gradient[AttentionCall], of=[AttentionCall]):
    understands = (
        *("q", "k", "v", "scale", "softcap", *ADDED_TO_SCORES, "empty_rows", "dropout_p", "seed"),
        *("lowest_offset", "highest_offset", "plan_bits", "plan_blocks", "causal", "window_left", "window_right"),
        *("offsets", "positions", "padded_length", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
    )

    def forward(self, call: AttentionCall) -> tuple[Any, Tensors]:
        out, log_sums = call.replace(with_lse=True).run()
        return (out, None), {"out": out, "log_sums": log_sums, **call.tensors()}

    def backward(self, call: AttentionCall, saved: Tensors, *gradients: Any) -> Tensors:
        d_out, _ = gradients
        biases = self.needs.intersection(ADDED_TO_SCORES)
        dq, dk, dv, d_scores = call.to(
            AttentionBackwardCall,
            d_out=d_out,
            out=saved["out"],
            log_sums=saved["log_sums"],
            for_biases=bool(biases),
            reproducible=torch.are_deterministic_algorithms_enabled(),
        ).run()
        found = {"q": dq, "k": dk, "v": dv} | {name: d_scores.sum_to_size(saved[name].shape) for name in sorted(biases)}
        if "empty_rows" in self.needs:
            of_empty = torch.where(saved["log_sums"][..., 1:] == -math.inf, d_out.float(), 0)
            by_head = _sum_over_queries(of_empty, call.query_offsets())
            found["empty_rows"] = by_head.unflatten(1, (call.k.shape[1], -1)).sum(2)
        return found
