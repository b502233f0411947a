"""The experts' ops. A pair is one token with one of its choices, as in csrc/common/experts.h."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.call import Call, Operand
from fusedops.ops.library import TYPE_NUMBERS
from fusedops.ops.traits import Lowering, PerToken, along, lower_precision

GATE = ("activation", "interleaved", "limit", "up_offset")
LAYERS = ("gate_up_weight", "down_weight", "gate_up_bias", "down_bias")
ROUTED = ("x", "indices", "weights")


class Gated(Call):
    activation: str = "silu"
    interleaved: bool = False
    limit: float = 0.0
    up_offset: float = 0.0

    lowering = Lowering.DENSE_RESULTS


class Whole(Gated):
    x: Operand
    indices: Operand
    weights: Operand
    gate_up_weight: Operand
    down_weight: Operand
    gate_up_bias: Operand | None = None
    down_bias: Operand | None = None

    def fake(self) -> Any:
        return self.x.new_empty(self.x.shape)


class ExpertsCall(Whole, op="_experts"):
    per_token = PerToken(ROUTED, (*LAYERS, *GATE))


class PublicExpertsCall(Whole, op="experts"):
    per_token = ExpertsCall.per_token
    autocast = lower_precision(keep=("weights",))
    sharding = along(ROUTED, -2)

    def with_gradient(self) -> Tensor:
        return self.to(ExpertsCall).with_gradient()


class ExpertsForwardCall(Whole, op="_experts_forward"):
    """Also gives the first product, before the gate."""

    def fake(self) -> tuple[Tensor, Tensor]:
        return super().fake(), self.x.new_empty(self.indices.numel(), self.gate_up_weight.shape[1])


class Step(Call):
    """`fusedops.hf` calls these around a gate that we do not know, so they record their own gradients."""

    indices: Operand

    lowering = Lowering.DENSE_RESULTS

    def with_gradient(self) -> Tensor:
        return self.gradient.apply(self)


class GroupedLinearCall(Step, op="_experts_linear"):
    """A row for each pair: its expert's linear of its row of x, or if `by_token` of its token's."""

    x: Operand
    weight: Operand
    bias: Operand | None = None
    by_token: bool
    clears: bool = True  # or else the rows of skipped pairs hold anything

    def fake(self) -> Tensor:
        return self.x.new_empty(self.indices.numel(), self.weight.shape[1])


class ExpertSumCall(Step, op="_experts_sum"):
    rows: Operand
    weights: Operand | None = None
    experts: int

    def fake(self) -> Tensor:
        return self.rows.new_empty(self.indices.shape[0], self.rows.shape[1])


class WeightGradientCall(Call, op="_experts_weight_gradient"):
    """For each expert, `left.T @ right` over its pairs."""

    left: Operand
    right: Operand
    indices: Operand
    experts: int
    left_by_token: bool
    right_by_token: bool

    lowering = Lowering.DENSE_RESULTS

    def fake(self) -> Tensor:
        return self.left.new_empty(self.experts, self.left.shape[1], self.right.shape[1])


class GateBackwardCall(Gated, op="_experts_gate_backward"):
    """Gives the first product's gradient, the gate's result times the weights, and the weights' gradient in fp32."""

    d_inner: Operand  # as if the weights were ones
    before: Operand
    indices: Operand
    weights: Operand
    experts: int

    def fake(self) -> tuple[Tensor, ...]:
        d_weights = self.weights.new_empty(self.weights.shape, dtype=torch.float32)
        return self.before.new_empty(self.before.shape), self.d_inner.new_empty(self.d_inner.shape), d_weights


class ChooseCall(Call, op="_experts_choose"):
    """`topk` along the last axis: of the scores, or of their softmax, and then perhaps divided by their sum."""

    scores: Operand
    chosen: int
    softmax: bool
    normalise: bool
    dtype: int

    lowering = Lowering.DENSE_RESULTS

    def fake(self) -> tuple[Tensor, Tensor]:
        shape, new = (*self.scores.shape[:-1], self.chosen), self.scores.new_empty
        return new(shape, dtype=TYPE_NUMBERS[self.dtype]), new(shape, dtype=torch.int64)
