"""The norms' ops."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fusedops.ops.call import Call, Operand
from fusedops.ops.gradient import draw_seed
from fusedops.ops.library import TYPE_NUMBERS, type_number
from fusedops.ops.traits import ROW_AXES, Autocast, Lowering, PerToken, along

MODULATION = ("gate", "scale", "shift")


class Norm(Call):
    """norm(x * gate + residual) * (weight + weight_offset) + bias. It is LayerNorm if `centered`, else RMSNorm.

    `scale` and `shift` take the places of `weight` and `bias`. They and the gate may differ by sample or by token.
    """

    x: Operand
    residual: Operand | None = None
    weight: Operand | None = None
    bias: Operand | None = None
    eps: float
    centered: bool = False
    dtype: int  # of the result, as an index into TYPE_NUMBERS
    weight_offset: float = 0.0
    gate: Operand | None = None
    scale: Operand | None = None
    shift: Operand | None = None

    lowering = Lowering.DENSE_RESULTS


class NormCall(Norm, op="_norm"):
    dropout_p: float = 0.0  # of x
    seed: Operand | None = None

    per_token: ClassVar[PerToken | None] = PerToken(
        rows=("x", "residual", *MODULATION),
        shared=("weight", "bias", "eps", "centered", "dtype", "weight_offset", "dropout_p"),
    )

    def fake(self) -> Any:
        return self.x.new_empty(self.x.shape, dtype=TYPE_NUMBERS[self.dtype])


class AddNormCall(NormCall, op="_add_norm"):
    """Gives the sum too."""

    residual: Operand

    def fake(self) -> tuple[Tensor, ...]:
        total = self.x.new_empty(self.x.shape, dtype=torch.promote_types(self.x.dtype, self.residual.dtype))
        return super().fake(), total


class AddNormAndCopyCall(AddNormCall, op="_add_norm_and_copy"):
    """Gives the norm once more, in another type."""

    copy_dtype: int

    lowering = Lowering.ANY_STRIDES
    per_token = None

    def fake(self) -> tuple[Tensor, ...]:
        return *super().fake(), self.x.new_empty(self.x.shape, dtype=TYPE_NUMBERS[self.copy_dtype])


class Float8NormCall(Norm, op="_norm_float8"):
    """Gives the result in FP8, each row's scale, and the sum, which without a residual is empty."""

    rounds_scale: bool  # to the result's type
    lifts_zero: bool  # a row of zeros gets the scale of a row of ones

    def fake(self) -> tuple[Tensor, ...]:
        x, residual = self.x, self.residual
        total = x.new_empty(0) if residual is None else x.new_empty(x.shape, dtype=torch.result_type(x, residual))
        return (
            x.new_empty(x.shape, dtype=torch.float8_e4m3fn),
            x.new_empty(*x.shape[:-1], 1, dtype=torch.float32),
            total,
        )


class NormBackwardCall(Call, op="_norm_backward"):
    """Gives the gradients of x, the residual, the weight and the bias. One whose type is None is empty."""

    dy: Operand
    d_total: Operand | None
    dy_copy: Operand | None
    total: Operand
    weight: Operand | None
    seed: Operand | None
    eps: float
    centered: bool
    weight_offset: float
    dropout_p: float
    x_dtype: int
    residual_dtype: int | None
    weight_dtype: int | None
    bias_dtype: int | None
    gate: Operand | None = None
    scale: Operand | None = None

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> tuple[Tensor, ...]:
        def empty(shape: Any, number: int | None) -> Tensor:
            return (
                self.total.new_empty(0) if number is None else self.total.new_empty(shape, dtype=TYPE_NUMBERS[number])
            )

        whole, row = self.total.shape, self.total.shape[-1:]
        terms = empty(whole, self.x_dtype), empty(whole, self.residual_dtype)
        return *terms, empty(row, self.weight_dtype), empty(row, self.bias_dtype)


class PublicNorm(Call):
    x: Operand
    weight: Operand | None
    bias: Operand | None = None
    eps: float

    centered: ClassVar[bool]
    sharding = along(("x", "residual"), *ROW_AXES)

    def private_call(self) -> NormCall:
        return self.to(NormCall, centered=self.centered, dtype=type_number(self.x.dtype))

    def fake(self) -> Any:
        return self.x.new_empty(self.x.shape)

    def with_gradient(self) -> Any:
        return self.private_call().with_gradient()


class PublicAddNorm(PublicNorm):
    residual: Operand
    dropout_p: float = 0.0

    without_add: ClassVar[type[PublicNorm]]

    def total_type(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, self.residual.dtype)

    def private_call(self) -> NormCall:
        seed = draw_seed(self.x, self.dropout_p)
        return self.to(AddNormCall, centered=self.centered, dtype=type_number(self.total_type()), seed=seed)

    def fake(self) -> tuple[Tensor, ...]:
        return tuple(self.x.new_empty(self.x.shape, dtype=self.total_type()) for _ in ("y", "total"))


def _in_float32(call: PublicNorm, _device: str) -> Tensor:
    return call.replace(x=call.x.float()).run()


def _adding_in_float32(call: PublicAddNorm, _device: str) -> tuple[Tensor, Tensor]:
    """Autocast leaves the add alone, so a 16-bit total stays 16-bit while its norm is fp32."""
    y, total = call.run()
    if y.dtype != torch.float32:
        y = call.without_add(x=total.float(), weight=call.weight, bias=call.bias, eps=call.eps).run()
    return y, total


# Which norms autocast runs in fp32 depends on the device and on torch's version.
class LayerNormCall(PublicNorm, op="layer_norm"):
    eps: float = 1e-5

    centered = True
    autocast = Autocast(_in_float32, like="layer_norm")


class RmsNormCall(PublicNorm, op="rms_norm"):
    eps: float = 1e-6

    centered = False
    autocast = Autocast(_in_float32, like="rms_norm")


class AddLayerNormCall(PublicAddNorm, op="add_layer_norm"):
    eps: float = 1e-5

    centered, without_add = True, LayerNormCall
    autocast = Autocast(_adding_in_float32, like="layer_norm")


class AddRmsNormCall(PublicAddNorm, op="add_rms_norm"):
    eps: float = 1e-6

    centered, without_add = False, RmsNormCall
    autocast = Autocast(_adding_in_float32, like="rms_norm")
