"""Rotary's gradient: the same kernel, turning the other way."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.gradient import Gradient, Tensors
from fusedops.ops.library import type_number
from fusedops.ops.rotary.calls import RotaryCall


def _sides(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second channel of each pair."""
    turned = x[..., : 2 * pairs]
    return (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])


def _joined(a: Tensor, b: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([a, b], -1).flatten(-2) if interleaved else torch.cat([a, b], -1)


def _swapped(table: Tensor, interleaved: bool) -> Tensor:
    """With each pair's channels exchanged. On a CPU, torch 2.11 cannot compile a `cat` of packed rows."""
    return table.unflatten(-1, (-1, 2) if interleaved else (2, -1)).flip(-1 if interleaved else -2).flatten(-2)


class RotaryGradient(Gradient[RotaryCall], of=[RotaryCall]):
    understands = ("q", "k", "cos", "sin", "interleaved", "per_channel", "q_dtype", "k_dtype")

    def forward(self, call: RotaryCall) -> tuple[Any, Tensors]:
        self.type, self.has_k = type_number(call.q.dtype), call.k is not None
        return call.run(), call.tensors() if self.needs & {"cos", "sin"} else {"cos": call.cos, "sin": call.sin}

    def backward(self, call: RotaryCall, saved: Tensors, *gradients: Any) -> Tensors:
        dq, dk = gradients
        back = -_swapped(call.sin, call.interleaved) if call.per_channel else -call.sin
        common = torch.promote_types(dq.dtype, dk.dtype)
        q, k = call.replace(
            q=dq.to(common), k=dk.to(common) if self.has_k else None, sin=back, q_dtype=self.type, k_dtype=self.type
        ).run()
        if not self.needs & {"cos", "sin"}:
            return {"q": q, "k": k}
        d_cos, d_sin = _table_gradients(call, call.q, dq)
        if call.k is not None:
            k_cos, k_sin = _table_gradients(call, call.k, dk)
            d_cos, d_sin = d_cos + k_cos, d_sin + k_sin
        return {"q": q, "k": k, "cos": d_cos, "sin": d_sin}


def _table_gradients(call: RotaryCall, x: Tensor, dy: Tensor) -> list[Tensor]:
    """Of cos and sin. Tables are seldom learned, so this is left to PyTorch."""
    pairs = call.cos.shape[-1] // (1 + call.per_channel)
    (a, b), (da, db) = (_sides(each.float(), pairs, call.interleaved) for each in (x, dy))
    by_side = [(da * a, db * b), (-da * b, db * a)]
    joined = (_joined(*two, call.interleaved) if call.per_channel else two[0] + two[1] for two in by_side)
    return [table.sum_to_size(call.cos.shape) for table in joined]
