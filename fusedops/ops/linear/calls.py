"""The products' forward ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.ops.call import Call, Operand
from fusedops.ops.library import TYPE_NUMBERS, native
from fusedops.ops.rotary.calls import HeadNorms
from fusedops.ops.traits import ROW_AXES, Lowering, PerToken, Way, along, lower_precision

Layer = tuple[Operand, Operand | None]  # a weight and its bias


def empty_product(x: Tensor, weight: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(0 if weight is None else (*x.shape[:-1], weight.shape[0]), dtype=dtype)


class Quantised(Call):
    """A weight or an x with a scale is in int8 or FP8. The scale has an entry for each of its rows, or one for all."""

    scale0: Operand | None = None  # these go with `weight_names`, in their order
    scale1: Operand | None = None
    scale2: Operand | None = None
    x_scale: Operand | None = None
    dtype: int = 0  # with that, the results' type, as an index into TYPE_NUMBERS
    fast_sums: bool = False  # FP8 products may stay in the tensor cores' short sums

    def weight_names(self) -> list[str]:
        return [name for name in self.defaults if "weight" in name and getattr(self, name) is not None]

    def result_type(self) -> torch.dtype | None:
        return None if self.x_scale is None else TYPE_NUMBERS[self.dtype]


class Adapter(NamedTuple):
    """Adds `scale * x @ a.T @ b.T` to a weight's product (LoRA). Its tensors may have any floating-point type."""

    x: Operand | None = None  # if it is not the layer's. Without `a`, it is `scale * x @ a.T` already.
    a: Operand | None = None
    b: Operand | None = None
    scale: float = 1.0

    @staticmethod
    def names(index: int) -> tuple[str, ...]:
        return tuple(f"adapter_{field}{index}" for field in Adapter._fields)

    def named(self, index: int) -> dict[str, Any]:
        return dict(zip(self.names(index), self, strict=True))


ADAPTERS = tuple(name for index in range(native.MAX_SIBLINGS) for name in Adapter.names(index))


class Adapted(Call):
    """An `Adapter` for each weight, in their order."""

    adapter_x0: Operand | None = None
    adapter_a0: Operand | None = None
    adapter_b0: Operand | None = None
    adapter_scale0: float = 1.0
    adapter_x1: Operand | None = None
    adapter_a1: Operand | None = None
    adapter_b1: Operand | None = None
    adapter_scale1: float = 1.0
    adapter_x2: Operand | None = None
    adapter_a2: Operand | None = None
    adapter_b2: Operand | None = None
    adapter_scale2: float = 1.0

    def adapters(self) -> dict[int, Adapter]:
        every = (Adapter(*(getattr(self, name) for name in Adapter.names(i))) for i in range(native.MAX_SIBLINGS))
        return {index: adapter for index, adapter in enumerate(every) if adapter.b is not None}


class InputNorm(Call):
    """With a gain, x is first RMS-normalised, and multiplied by `gain + gain_offset`."""

    gain: Operand | None = None
    eps: float = 0.0
    gain_offset: float = 0.0


class OneLayer(Call):
    x: Operand
    weight: Operand
    bias: Operand | None = None

    def fake(self) -> Any:
        return empty_product(self.x, self.weight)


class GatedLayer(OneLayer, Adapted):
    """activation(x @ weight.T + bias) * (x @ up_weight.T + up_bias) + residual"""

    activation: str = "none"
    up_weight: Operand | None = None
    up_bias: Operand | None = None
    residual: Operand | None = None


class LinearCall(GatedLayer, InputNorm, Quantised, op="_linear"):
    lowering = Lowering.DENSE_RESULTS
    per_token = PerToken(
        rows=("x", "residual"),
        shared=("weight", "bias", "activation", "up_weight", "up_bias", "gain", "eps", "gain_offset"),
    )

    def fake(self) -> Any:
        return empty_product(self.x, self.weight, self.result_type())


class LinearNormCall(OneLayer, op="_linear_norm"):
    """norm((x @ weight.T + bias) * gate + residual) * (gain + gain_offset) + shift"""

    residual: Operand
    gain: Operand | None = None
    shift: Operand | None = None
    eps: float
    centered: bool
    gain_offset: float = 0.0
    gate: Operand | None = None

    lowering = Lowering.DENSE_RESULTS


class LinearAddNormCall(LinearNormCall, op="_linear_add_norm"):
    """Gives the sum too."""

    def fake(self) -> tuple[Tensor, Tensor]:
        return super().fake(), super().fake()


class Siblings(Quantised, Adapted):
    """Up to three layers on one input. An absent layer's result is empty."""

    x: Operand
    weight0: Operand
    bias0: Operand | None = None
    weight1: Operand | None = None
    bias1: Operand | None = None
    weight2: Operand | None = None
    bias2: Operand | None = None

    lowering = Lowering.DENSE_RESULTS

    @staticmethod
    def naming(layers: Sequence[Layer]) -> dict[str, Any]:
        """The arguments that stand for these layers."""
        return {
            f"{name}{i}": x for i, layer in enumerate(layers) for name, x in zip(("weight", "bias"), layer, strict=True)
        }

    def layers(self) -> list[Layer]:
        return [(self.weight0, self.bias0), (self.weight1, self.bias1), (self.weight2, self.bias2)]

    def fake(self) -> tuple[Tensor, ...]:
        return tuple(empty_product(self.x, weight, self.result_type()) for weight, _ in self.layers())


SIBLING_LAYERS = ("weight0", "bias0", "weight1", "bias1", "weight2", "bias2")


class SiblingLinearCall(Siblings, InputNorm, op="_sibling_linear"):
    weight1: Operand

    per_token = PerToken(rows=("x",), shared=(*SIBLING_LAYERS, "gain", "eps", "gain_offset"))


class LinearRotaryCall(Siblings, HeadNorms, op="_linear_rotary"):
    """The first `q_heads` heads of the results, and the next `k_heads`, are rotated."""

    cos: Operand
    sin: Operand
    q_heads: int
    k_heads: int
    interleaved: bool = False


class LinearIntoCall(Quantised, HeadNorms, op="_linear_into"):
    """Three siblings, rotated if there are tables. They are written to three longer tensors, from token `start` on."""

    x: Operand
    weight0: Operand
    bias0: Operand | None = None
    weight1: Operand
    bias1: Operand | None = None
    weight2: Operand
    bias2: Operand | None = None
    out0: Operand
    out1: Operand
    out2: Operand
    start: int
    cos: Operand | None = None
    sin: Operand | None = None
    q_heads: int = 0
    k_heads: int = 0
    interleaved: bool = False

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> None:
        return None


class LinearCacheRotaryCall(Siblings, HeadNorms, op="_linear_cache_rotary"):
    """Gives the rotated q, and writes the rotated k, and v, to these slots of a cache."""

    weight1: Operand
    weight2: Operand
    k_cache: Operand
    v_cache: Operand
    slots: Operand
    cos: Operand
    sin: Operand
    x_gain: Operand | None = None  # these three are an `InputNorm`'s
    x_eps: float = 0.0
    x_gain_offset: float = 0.0

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> Any:
        return empty_product(self.x, self.weight0, self.result_type())


class PublicLinearCall(OneLayer, op="linear"):
    activation: str = "none"
    residual: Operand | None = None

    autocast = lower_precision()
    sharding = (Way({"weight": -2, "bias": -1, "residual": -1}, -1), *along(("x", "residual"), *ROW_AXES))

    def with_gradient(self) -> Tensor:
        return self.to(LinearCall).with_gradient()


class GatedLinearCall(Call, op="gated_linear"):
    x: Operand
    gate_weight: Operand
    up_weight: Operand
    activation: str = "silu"

    autocast = lower_precision()
    sharding = (Way({"gate_weight": -2, "up_weight": -2}, -1), *along(("x",), *ROW_AXES))

    def fake(self) -> Tensor:
        return empty_product(self.x, self.gate_weight)

    def with_gradient(self) -> Tensor:
        return self.to(LinearCall, {"gate_weight": "weight"}).with_gradient()


class MatmulCall(Call, op="matmul"):
    a: Operand
    b: Operand
    bias: Operand | None = None
    c: Operand | None = None
    alpha: float = 1.0
    beta: float = 0.0
    activation: str = "none"

    autocast = lower_precision()
    sharding = (*along(("b", "bias", "c"), -1), *along(("a", "c"), -2), *along(("a", "b", "c"), -3, -4))

    def fake(self) -> Tensor:
        a, b = self.a, self.b
        if min(a.dim(), b.dim()) < 2:
            raise ValueError(
                f"matmul: a has {a.dim()} axes and b {b.dim()}, but they must be [..., m, k] and [..., k, n]"
            )
        return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def with_gradient(self) -> Tensor:
        a, b = self.a, self.b
        is_layer = a.dim() >= 2 and b.dim() == 2 and a.shape[-1] == b.shape[0]
        if is_layer and self.has_only("a", "b", "bias", "beta", "activation"):
            return LinearCall(x=a, weight=b.T, bias=self.bias, activation=self.activation).with_gradient()
        return super().with_gradient()
