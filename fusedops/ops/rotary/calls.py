"""Rotary's ops."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.call import Call, Operand
from fusedops.ops.library import TYPE_NUMBERS, type_number
from fusedops.ops.traits import ROW_AXES, Lowering, PerToken, along


def _empty_result(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Laid out as `result_for` in csrc/ops/rotary.cpp lays it out."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports sympy, which takes a second

    if x.dim() == 4 and guard_or_false(x.stride(1) < x.stride(2)):  # the number of packed rows is unknown
        return x.new_empty(x.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
    return x.new_empty(x.shape, dtype=dtype)


class HeadNorms(Call):
    """With a gain, each head of q or k is first RMS-normalised, and multiplied by `gain + gain_offset`."""

    q_gain: Operand | None = None
    k_gain: Operand | None = None
    eps: float = 0.0
    gain_offset: float = 0.0


class Rotation(Call):
    q: Operand
    cos: Operand
    sin: Operand
    interleaved: bool = False


class RotaryCall(Rotation, HeadNorms, op="_rotary"):
    """Gives the new q and k. Without k, the second result is empty."""

    k: Operand | None = None
    per_channel: bool = False  # the tables have an entry for each channel, rather than for each pair
    q_dtype: int  # of the results, as indices into TYPE_NUMBERS
    k_dtype: int

    lowering = Lowering.ANY_STRIDES
    per_token = PerToken(
        rows=("q", "k", "cos", "sin"),
        shared=("interleaved", "per_channel", "q_dtype", "k_dtype", "q_gain", "k_gain", "eps", "gain_offset"),
    )

    def fake(self) -> tuple[Tensor, Tensor]:
        k_dtype = TYPE_NUMBERS[self.k_dtype]
        k = self.q.new_empty(0, dtype=k_dtype) if self.k is None else _empty_result(self.k, k_dtype)
        return _empty_result(self.q, TYPE_NUMBERS[self.q_dtype]), k


class CacheRotaryCall(Rotation, HeadNorms, op="_cache_rotary"):
    """Gives the new q, and writes the new k, and v, to these slots of a cache."""

    k: Operand
    v: Operand
    k_cache: Operand
    v_cache: Operand
    slots: Operand
    per_channel: bool = False
    q_dtype: int

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> Tensor:
        return _empty_result(self.q, TYPE_NUMBERS[self.q_dtype])


class NormRotaryCall(Call, op="_norm_rotary"):
    """An RMSNorm across all the heads, then rotary of neighbouring channels. All are [samples, tokens, channels]."""

    x: Operand
    weight: Operand | None = None
    eps: float
    weight_offset: float = 0.0
    cos: Operand
    sin: Operand

    lowering = Lowering.DENSE_RESULTS

    def fake(self) -> Tensor:
        return self.x.new_empty(self.x.shape)


class PublicRotaryCall(Rotation, op="rotary"):
    k: Operand

    sharding = along(("q", "k", "cos", "sin"), *ROW_AXES)

    def fake(self) -> tuple[Tensor, Tensor]:
        return _empty_result(self.q, self.q.dtype), _empty_result(self.k, self.q.dtype)

    def with_gradient(self) -> Any:
        dtype = type_number(self.q.dtype)
        return self.to(RotaryCall, q_dtype=dtype, k_dtype=dtype).with_gradient()
