"""The norms' gradients. They save the norm's input alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.backward.autograd import draw_seed, first_derivative, gradient_of, twin_of
from fusedops.ops.registry import TYPE_NUMBERS, fake, ops, type_number


class Norm(torch.autograd.Function):
    """Takes the arguments of `_norm`. With a residual it gives the total too, and with one more type y in that."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        x, residual, weight, bias, eps, centered, _, weight_offset, dropout_p, seed, *copy_type = args
        op = ops._norm if residual is None else ops._add_norm_and_copy if copy_type else ops._add_norm
        results = op.default(*args)
        ctx.save_for_backward(x if residual is None else results[1], weight, seed)
        ctx.options = eps, centered, weight_offset, dropout_p
        ctx.types = [None if each is None else type_number(each.dtype) for each in (x, residual, weight, bias)]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @first_derivative
    def backward(
        ctx: Any, saved: Any, dy: Tensor | None, d_total: Tensor | None = None, dy_copy: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        total, _, seed = saved
        x_type, *types = ctx.types
        types = [number if needed else None for number, needed in zip(types, ctx.needs_input_grad[1:], strict=False)]
        shared = seed is None and types[0] == x_type  # then one tensor is the gradient of both terms
        if dy is None:
            dy, dy_copy = torch.zeros_like(total) if dy_copy is None else dy_copy, None
        dx, d_residual, *sums = ops._norm_backward.default(
            dy, d_total, dy_copy, *saved, *ctx.options, x_type, None if shared else types[0], *types[1:]
        )
        return dx, dx if shared else d_residual, *sums


def _apply(*args: Any) -> Any:
    """Fills in the defaults of `_norm`."""
    return Norm.apply(*args, *(0.0, 0.0, None)[len(args) - 7 :])


@twin_of("_norm")
def train_norm(*args: Any) -> Tensor:
    return _apply(*args) if args[1] is None else _apply(*args)[0]


@twin_of("_add_norm")
def train_add_norm(*args: Any) -> tuple[Tensor, Tensor]:
    return _apply(*args)


@twin_of("_add_norm_and_copy")
def train_add_norm_and_copy(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return Norm.apply(*args)


def _plain(centered: bool, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _apply(x, None, weight, bias, eps, centered, type_number(x.dtype))


def _adding(centered: bool, x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *options, dropout_p = rest
    dtype = type_number(torch.promote_types(x.dtype, residual.dtype))
    return _apply(x, residual, *options, centered, dtype, 0.0, dropout_p, draw_seed(x, dropout_p))


for _name, _centered in (("layer_norm", True), ("rms_norm", False)):
    gradient_of(_name)(partial(_plain, _centered))
    gradient_of(f"add_{_name}")(partial(_adding, _centered))


@fake("_norm_backward")
def _backward(
    _dy: Tensor, _d_total: Tensor | None, _copy: Tensor | None, total: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    shapes = 2 * [total.shape] + 2 * [total.shape[-1:]]
    return tuple(
        total.new_empty(0) if number is None else total.new_empty(shape, dtype=TYPE_NUMBERS[number])
        for shape, number in zip(shapes, rest[-4:], strict=True)
    )
