"""The experts' gradients. The whole op saves only its first product."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.experts.calls import (
    GATE,
    LAYERS,
    ROUTED,
    ExpertsCall,
    ExpertsForwardCall,
    ExpertSumCall,
    GateBackwardCall,
    GroupedLinearCall,
    WeightGradientCall,
)
from fusedops.ops.gradient import Gradient, Tensors
from fusedops.ops.library import native


class _Routed:
    """The steps that the gradients share. An operand is a tensor, and whether it has a row for each token."""

    def __init__(self, indices: Tensor, experts: int) -> None:
        self.indices, self.experts = indices, experts

    def is_skipped(self) -> Tensor:
        return (self.indices < 0) | (self.indices >= self.experts)

    def of_rows(self, dy: tuple[Tensor, bool], weight: Tensor, clears: bool = False) -> Tensor:
        return GroupedLinearCall(x=dy[0], by_token=dy[1], indices=self.indices, weight=weight.mT, clears=clears).run()

    def of_tokens(self, dy: Tensor, weight: Tensor) -> Tensor:
        return ExpertSumCall(rows=self.of_rows((dy, False), weight), indices=self.indices, experts=self.experts).run()

    def of_weight(self, dy: tuple[Tensor, bool], x: tuple[Tensor, bool], weight: Tensor) -> Tensor:
        """Laid out like the weight, so that autograd need not copy it."""
        return self._products(x, dy).mT if weight.stride(2) != 1 else self._products(dy, x)

    def of_bias(self, dy: tuple[Tensor, bool], weights: Tensor | None = None) -> Tensor:
        """A bias is the weight of one more input. The product has eight: in fp32, shorter sums in each round less."""
        lanes, device = native.VECTOR_ELEMENTS, dy[0].device
        used = lanes if dy[0].dtype == torch.float32 else 1
        inputs = torch.arange(self.indices.numel(), device=device)[:, None] % used == torch.arange(lanes, device=device)
        inputs = inputs if weights is None else torch.where(inputs, weights.reshape(-1, 1), 0)
        return self._products(dy, (inputs.to(dy[0].dtype), False))[..., :used].sum(-1)

    def _products(self, left: tuple[Tensor, bool], right: tuple[Tensor, bool]) -> Tensor:
        return WeightGradientCall(
            left=left[0],
            left_by_token=left[1],
            right=right[0],
            right_by_token=right[1],
            indices=self.indices,
            experts=self.experts,
        ).run()


class ExpertsGradient(Gradient[ExpertsCall], of=[ExpertsCall]):
    understands = (*ROUTED, *LAYERS, *GATE)

    def forward(self, call: ExpertsCall) -> tuple[Any, Tensors]:
        y, before = call.to(ExpertsForwardCall).run()
        unread = set() if "gate_up_weight" in self.needs else {"x"}
        return y, {"before": before} | {name: x for name, x in call.tensors().items() if name not in unread}

    def backward(self, call: ExpertsCall, saved: Tensors, *gradients: Any) -> Tensors:
        dy, experts = (gradients[0], True), call.down_weight.shape[0]
        routed = _Routed(call.indices, experts)
        d_before, weighted, d_weights = GateBackwardCall(
            d_inner=routed.of_rows(dy, call.down_weight),
            before=saved["before"],
            indices=call.indices,
            weights=call.weights,
            experts=experts,
            **{name: getattr(call, name) for name in GATE},
        ).run()

        def of_weights() -> Tensor:
            if call.down_bias is None:
                return d_weights
            by_bias = (dy[0].float() @ call.down_bias.float().T).gather(1, call.indices.long().clamp(0, experts - 1))
            return d_weights + by_bias.masked_fill(routed.is_skipped(), 0)

        ways = {
            "down_weight": lambda: routed.of_weight(dy, (weighted, False), call.down_weight),
            "down_bias": lambda: routed.of_bias(dy, call.weights),
            "weights": of_weights,
            "x": lambda: routed.of_tokens(d_before, call.gate_up_weight),
            "gate_up_weight": lambda: routed.of_weight((d_before, False), (call.x, True), call.gate_up_weight),
            "gate_up_bias": lambda: routed.of_bias((d_before, False)),
        }
        return {name: way() for name, way in ways.items() if name in self.needs}


class GroupedLinearGradient(Gradient[GroupedLinearCall], of=[GroupedLinearCall]):
    understands = ("x", "indices", "weight", "bias", "by_token", "clears")

    def forward(self, call: GroupedLinearCall) -> tuple[Any, Tensors]:
        return call.run(), {"indices": call.indices, "weight": call.weight} | (
            {"x": call.x} if "weight" in self.needs else {}
        )

    def backward(self, call: GroupedLinearCall, saved: Tensors, *gradients: Any) -> Tensors:
        dy, weight = (gradients[0], False), call.weight
        routed = _Routed(call.indices, weight.shape[0])
        ways = {
            "x": lambda: routed.of_tokens(dy[0], weight) if call.by_token else routed.of_rows(dy, weight, clears=True),
            "weight": lambda: routed.of_weight(dy, (call.x, call.by_token), weight),
            "bias": lambda: routed.of_bias(dy),
        }
        return {name: way() for name, way in ways.items() if name in self.needs}


class ExpertSumGradient(Gradient[ExpertSumCall], of=[ExpertSumCall]):
    understands = ("rows", "indices", "weights", "experts")

    def forward(self, call: ExpertSumCall) -> tuple[Any, Tensors]:
        return call.run(), call.tensors()

    def backward(self, call: ExpertSumCall, saved: Tensors, *gradients: Any) -> Tensors:
        dy, skipped = gradients[0][:, None], _Routed(call.indices, call.experts).is_skipped()
        weighted = dy if call.weights is None else dy * call.weights[..., None]
        found = {"rows": torch.where(skipped[..., None], 0, weighted).flatten(0, 1)}
        if "weights" in self.needs:
            products = dy.float() * call.rows.unflatten(0, call.indices.shape)
            found["weights"] = products.sum(-1).masked_fill(skipped, 0)
        return found
