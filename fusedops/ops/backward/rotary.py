"""Rotary's gradient: the same kernel, turning the other way."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.backward.autograd import first_derivative, gradient_of, twin_of
from fusedops.ops.registry import ops, type_number


def _sides(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second channel of each pair."""
    turned = x[..., : 2 * pairs]
    return (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])


def _joined(a: Tensor, b: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([a, b], -1).flatten(-2) if interleaved else torch.cat([a, b], -1)


def _swapped(table: Tensor, interleaved: bool) -> Tensor:
    """With each pair's channels exchanged. On a CPU, torch 2.11 cannot compile a `cat` of packed rows."""
    return table.unflatten(-1, (-1, 2) if interleaved else (2, -1)).flip(-1 if interleaved else -2).flatten(-2)


class Rotary(torch.autograd.Function):
    """Takes the arguments of `_rotary`, without its gains."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *options: Any) -> Any:
        ctx.save_for_backward(cos, sin, *((q, k) if any(ctx.needs_input_grad[2:4]) else ()))
        ctx.layout, ctx.type, ctx.has_k = options[:2], type_number(q.dtype), k is not None
        return ops._rotary.default(q, k, cos, sin, *options)

    @staticmethod
    @first_derivative
    def backward(ctx: Any, saved: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor, ...]:
        (cos, sin, *inputs), (interleaved, per_channel) = saved, ctx.layout
        pairs = cos.shape[-1] // (1 + per_channel)
        back = -_swapped(sin, interleaved) if per_channel else -sin
        common = torch.promote_types(dq.dtype, dk.dtype)
        turned = ops._rotary.default(
            dq.to(common), dk.to(common) if ctx.has_k else None, cos, back, *ctx.layout, ctx.type, ctx.type
        )
        if not inputs:
            return turned

        # Tables are seldom learned, so their gradients are left to PyTorch.
        terms = []
        for x, dy in zip(inputs[: 1 + ctx.has_k], (dq, dk), strict=False):
            (a, b), (da, db) = (_sides(each.float(), pairs, interleaved) for each in (x, dy))
            by_side = [(da * a, db * b), (-da * b, db * a)]
            joined = (_joined(*two, interleaved) if per_channel else two[0] + two[1] for two in by_side)
            terms.append([table.sum_to_size(cos.shape) for table in joined])
        return *turned, *(sum(each[1:], each[0]) for each in zip(*terms, strict=True))


@gradient_of("rotary")
def _public(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    return Rotary.apply(q, k, cos, sin, interleaved, False, type_number(q.dtype), type_number(q.dtype))


@twin_of("_rotary")
def train_rotary(*args: Any) -> tuple[Tensor, Tensor]:
    return Rotary.apply(*args)
