"""Matrix products with their bias, activation, gate and residual."""

from typing import Any, Literal

import torch
from torch import Tensor

from fusedops.ops.registry import fake, lower_precision_under_autocast, ops

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "gelu_sigmoid", "silu"]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation = "none",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`.

    Args:
        x: `[..., inputs]`.
        weight: `[outputs, inputs]`. A transposed view costs no copy.
        bias: `[outputs]`.
        activation: `"gelu"` is the exact form, and `"gelu_tanh"` and `"gelu_sigmoid"` its approximations.
        residual: Shaped like the result.
    """
    return ops.linear.default(x, weight, bias, activation, residual)


def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: Activation = "silu") -> Tensor:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`: SwiGLU, or GeGLU with a GELU."""
    return ops.gated_linear.default(x, gate_weight, up_weight, activation)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation: Activation = "none",
) -> Tensor:
    """`activation(alpha * a @ b + beta * c + bias)`.

    Args:
        a: `[..., m, k]`.
        b: `[..., k, n]`. The batch axes of `a` and `b` broadcast.
        bias: `[n]`.
        c: Broadcasts to the result. It is not read when `beta` is 0.
    """
    return ops.matmul.default(a, b, bias, c, alpha, beta, activation)


@fake("linear", "gated_linear", "_linear", "_linear_norm")
def _linear(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@fake("_linear_add_norm")
def _linear_and_total(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _linear(x, weight), _linear(x, weight)


@fake("_sibling_linear", "_linear_rotary")
def _siblings(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(0) if weight is None else _linear(x, weight) for weight in (*rest, None)[0:5:2])


@fake("matmul")
def _matmul(a: Tensor, b: Tensor, *_: object) -> Tensor:
    if min(a.dim(), b.dim()) < 2:
        raise ValueError(f"matmul: a has {a.dim()} axes and b {b.dim()}, but they must be [..., m, k] and [..., k, n]")
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


lower_precision_under_autocast("linear", "gated_linear", "matmul")
