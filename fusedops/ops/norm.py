"""LayerNorm and RMSNorm over the last axis, alone or with the residual add before them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.registry import AUTOCAST_KEYS, TYPE_NUMBERS, fake, on_autocast, ops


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


def _empty_total(x: Tensor, residual: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))


@fake("layer_norm", "rms_norm")
def _plain(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@fake("add_layer_norm", "add_rms_norm")
def _adding(x: Tensor, residual: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _empty_total(x, residual), _empty_total(x, residual)


@fake("_norm")
def _general(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=TYPE_NUMBERS[rest[5]])


@fake("_add_norm")
def _general_adding(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _general(x, residual, *rest), _empty_total(x, residual)


@fake("_add_norm_and_copy")
def _copying(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *_general_adding(x, *rest), x.new_empty(x.shape, dtype=TYPE_NUMBERS[rest[-1]])


def _in_float32(name: str, x: Tensor, *rest: Any) -> Tensor:
    return getattr(ops, name).default(x.float(), *rest)


def _adding_in_float32(name: str, x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Autocast leaves the add alone, so a 16-bit total stays 16-bit while its norm is fp32."""
    y, total = getattr(ops, f"add_{name}").default(x, residual, *rest)
    return y if y.dtype == torch.float32 else _in_float32(name, total, *rest[:3]), total


# Which norms autocast runs in fp32 depends on the device and on torch's version.
for _name in ("layer_norm", "rms_norm"):
    for _device, _key in AUTOCAST_KEYS.items():
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", _key):
            on_autocast(_name, _device, partial(_in_float32, _name))
            on_autocast(f"add_{_name}", _device, partial(_adding_in_float32, _name))
