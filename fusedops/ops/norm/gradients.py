"""The norms' gradient. It saves the norm's input alone."""

from typing import Any

import torch

from fusedops.ops.gradient import Gradient, Tensors
from fusedops.ops.library import type_number
from fusedops.ops.norm.calls import AddNormAndCopyCall, AddNormCall, NormBackwardCall, NormCall


class NormGradient(Gradient[NormCall], of=[NormCall, AddNormCall, AddNormAndCopyCall]):
    understands = (
        *("x", "residual", "weight", "bias", "eps", "centered", "dtype", "weight_offset"),
        *("dropout_p", "seed", "copy_dtype"),
    )
    takes_absent_gradients = True

    @classmethod
    def apply(cls, call: NormCall) -> Any:
        if call.residual is None or isinstance(call, AddNormCall):
            return super().apply(call)
        return super().apply(call.to(AddNormCall))[0]  # the backward needs the total

    def forward(self, call: NormCall) -> tuple[Any, Tensors]:
        results = call.run()
        self.types = {name: type_number(x.dtype) for name, x in call.tensors().items() if name in {"x", *self.needs}}
        total = call.x if call.residual is None else results[1]
        return results, {"total": total, "weight": call.weight, "seed": call.seed}

    def backward(self, call: NormCall, saved: Tensors, *gradients: Any) -> Tensors:
        of_result = dict(enumerate(gradients))
        dy, d_total, dy_copy = map(of_result.get, range(3))
        if dy is None:
            dy, dy_copy = torch.zeros_like(saved["total"]) if dy_copy is None else dy_copy, None
        shared = call.seed is None and self.types.get("residual") == self.types["x"]  # one gradient serves both terms
        dx, d_residual, d_weight, d_bias = NormBackwardCall(
            dy=dy,
            d_total=d_total,
            dy_copy=dy_copy,
            total=saved["total"],
            weight=call.weight,
            seed=call.seed,
            eps=call.eps,
            centered=call.centered,
            weight_offset=call.weight_offset,
            dropout_p=call.dropout_p,
            x_dtype=self.types["x"],
            residual_dtype=None if shared else self.types.get("residual"),
            weight_dtype=self.types.get("weight"),
            bias_dtype=self.types.get("bias"),
        ).run()
        return {"x": dx, "residual": dx if shared else d_residual, "weight": d_weight, "bias": d_bias}
