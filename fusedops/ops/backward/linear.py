"""The gradients of the products. The activation's is our kernel, and the products themselves are the library's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.backward.autograd import first_derivative, gradient_of, twin_of
from fusedops.ops.registry import VECTOR, fake, ops


def addressable(x: Tensor) -> Tensor:
    """A copy, if the rows lie too far apart for the library's products. csrc/ops/blas.cpp has the same rule."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.clone() if isinstance(span, int) and span * x.itemsize >= 2**31 and span > x.numel() else x


def as_matrix(x: Tensor) -> Tensor:
    return addressable(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _input_gradient(gradients: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    terms = [
        each for dy, weight in zip(gradients, weights, strict=True) for each in (as_matrix(dy), addressable(weight))
    ]
    dx = torch.mm(*terms) if len(weights) == 1 else ops._linear_backward.default(*terms)
    return dx.view(*gradients[0].shape[:-1], dx.shape[1])


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Laid out like the weight, which saves a copy when it is accumulated."""
    dy, x = as_matrix(dy), as_matrix(x)
    return (x.T @ dy).T if weight.stride(0) == 1 else dy.T @ x


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, *needs: bool) -> list[Tensor | None]:
    """Of x, the weight and the bias, as needed. One op makes the usual set, since a step may wait for the host.

    The rest is left to ATen, whose products Inductor pads to whole vectors.
    """
    for_x, for_weight, for_bias = needs
    if for_weight and weight.stride(1) == 1 and weight.shape[0] % VECTOR == 0 and weight.shape[1] % VECTOR == 0:
        results = ops._linear_gradients.default(dy, x, weight if for_x else None, for_bias)
        return [result if needed else None for result, needed in zip(results, needs, strict=True)]
    return [
        _input_gradient([dy], [weight]) if for_x else None,
        _weight_gradient(dy, x, weight) if for_weight else None,
        as_matrix(dy).sum(0) if for_bias else None,
    ]


class Linear(torch.autograd.Function):
    """Takes the arguments of `_linear_forward`, and gives its results. x is saved only for a weight's gradient."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor | None, ...]:
        x, weight, _, ctx.activation, up_weight, *_ = args
        if any(ctx.needs_input_grad[:6]) and (ctx.activation != "none" or up_weight is not None):
            y, before, up = ops._linear_forward.default(*args)
        else:
            y, before, up = ops._linear.default(*args), None, None
        up = None if up_weight is None else up
        ctx.save_for_backward(
            x if ctx.needs_input_grad[1] or ctx.needs_input_grad[4] else None, weight, up_weight, before, up
        )
        ctx.set_materialize_grads(False)
        return y, before, up

    @staticmethod
    @first_derivative
    def backward(ctx: Any, saved: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return ()
        x, weight, up_weight, before, up = saved
        for_x, for_weight, for_bias, _none, for_up_weight, for_up_bias, _residual = ctx.needs_input_grad
        if before is None:
            return *_gradients(dy, x, weight, for_x, for_weight, for_bias), None, None, None, dy
        d_before, d_up, d_bias, d_up_bias = ops._linear_activation_backward.default(
            dy, before, up, ctx.activation, for_bias, for_up_bias
        )
        if up is None:
            return *_gradients(d_before, x, weight, for_x, for_weight, False)[:2], d_bias, None, None, None, dy
        dx = _input_gradient([d_before, d_up], [weight, up_weight]) if for_x else None
        d_weight = _weight_gradient(d_before, x, weight) if for_weight else None
        d_up_weight = _weight_gradient(d_up, x, up_weight) if for_up_weight else None
        return dx, d_weight, d_bias, None, d_up_weight, d_up_bias, dy


class Siblings(torch.autograd.Function):
    """Takes x, and then a weight and a bias for each sibling."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *parameters[::2])
        ctx.set_materialize_grads(False)
        return ops._sibling_linear.default(x, *parameters)

    @staticmethod
    @first_derivative
    def backward(ctx: Any, saved: Any, *gradients: Any) -> list[Tensor | None]:
        x, *weights = saved
        needs, layers = ctx.needs_input_grad, list(zip(gradients, weights, strict=False))
        used = [layer for layer in layers if layer[0] is not None]
        results = [_input_gradient(*zip(*used, strict=True)) if needs[0] and used else None]
        for (dy, weight), for_weight, for_bias in zip(layers, needs[1::2], needs[2::2], strict=True):
            results += [None, None] if dy is None else _gradients(dy, x, weight, False, for_weight, for_bias)[1:]
        return results


class Matmul(torch.autograd.Function):
    """For what is not a linear layer. The activation's input is worked out again, rather than kept."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:4])
        ctx.options = args[4:]
        return ops.matmul.default(*args)

    @staticmethod
    @first_derivative
    def backward(ctx: Any, saved: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, dy), (alpha, beta, activation) = map(addressable, (*saved[:2], dy)), ctx.options
        if activation != "none":
            before = ops.matmul.default(*saved, alpha, beta)
            dy = ops._linear_activation_backward.default(dy, before, None, activation, False, False)[0]
        formulas = (lambda: alpha * (dy @ b.mT), lambda: alpha * (a.mT @ dy), lambda: dy, lambda: beta * dy)
        wanted = zip(formulas, saved, ctx.needs_input_grad, strict=False)
        return tuple(formula().sum_to_size(x.shape) if needed else None for formula, x, needed in wanted)


@twin_of("_linear")
def train_linear(*args: Any) -> Tensor:
    return Linear.apply(*args, *[None] * (7 - len(args)))[0]


@twin_of("_sibling_linear")
def train_sibling_linear(*args: Any) -> tuple[Tensor, ...]:
    return Siblings.apply(*args)


@gradient_of("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None) -> Tensor:
    return train_linear(x, weight, bias, activation, None, None, residual)


@gradient_of("gated_linear")
def _gated(x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str) -> Tensor:
    return train_linear(x, gate_weight, None, activation, up_weight)


@gradient_of("matmul")
def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, c: Tensor | None, alpha: float, beta: float, act: str) -> Tensor:
    if a.dim() >= 2 and b.dim() == 2 and a.shape[-1] == b.shape[0] and c is None and alpha == 1:
        return train_linear(a, b.T, bias, act)
    return Matmul.apply(a, b, bias, c, alpha, beta, act)


@fake("_linear_forward")
def _forward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape = (*x.shape[:-1], weight.shape[0])
    return x.new_empty(shape), x.new_empty(shape), x.new_empty((0,) if rest[2] is None else shape)


@fake("_linear_gradients")
def _three_gradients(dy: Tensor, x: Tensor, weight: Tensor | None, for_bias: bool) -> tuple[Tensor, ...]:
    shapes = (0,) if weight is None else x.shape, (dy.shape[-1], x.shape[-1]), (dy.shape[-1] if for_bias else 0,)
    return tuple(map(dy.new_empty, shapes))


@fake("_linear_backward")
def _backward(dy: Tensor, weight: Tensor, *_: object) -> Tensor:
    return dy.new_empty(dy.shape[0], weight.shape[1])


@fake("_linear_activation_backward")
def _activation_backward(dy: Tensor, _before: Tensor, up: Tensor | None, _name: str, *for_sums: bool) -> Any:
    sums = (dy.new_empty(dy.shape[-1] if wanted else 0) for wanted in for_sums)
    return dy.new_empty(dy.shape), dy.new_empty((0,) if up is None else dy.shape), *sums
