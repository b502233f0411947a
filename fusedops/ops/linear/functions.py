"""Matrix products with their bias, activation, gate and residual."""

from typing import Literal

from torch import Tensor

from fusedops.ops.library import ops

Activation = Literal["none", "relu", "relu2", "gelu", "gelu_tanh", "gelu_sigmoid", "silu"]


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
            `"relu2"` is ReLU squared.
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
