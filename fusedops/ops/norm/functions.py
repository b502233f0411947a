"""LayerNorm and RMSNorm over the last axis, alone or with the residual add before them."""

from torch import Tensor

from fusedops.ops.library import ops


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, computed in fp32 and returned in `x`'s type.

    `weight` and `bias` are `[width]`, each in any of the three floating-point types.
    """
    return ops.layer_norm.default(x, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight + bias`, with the types of `layer_norm`."""
    return ops.rms_norm.default(x, weight, bias, eps)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(total, weight, bias), total` for `total = dropout(x, dropout_p) + residual`, in one pass.

    `residual` has `x`'s shape. Both results have the type of `x + residual`.
    """
    return ops.add_layer_norm.default(x, residual, weight, bias, eps, dropout_p)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(total, weight, bias), total` with the `total` and the rules of `add_layer_norm`."""
    return ops.add_rms_norm.default(x, residual, weight, bias, eps, dropout_p)
