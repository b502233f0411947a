"""The norms' gradient. It saves the norm's input, and x too only for a gate's gradient."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.gradient import Gradient, Tensors
from fusedops.ops.library import type_number
from fusedops.ops.norm.calls import MODULATION, AddNormAndCopyCall, AddNormCall, NormBackwardCall, NormCall


class NormGradient(Gradient[NormCall], of=[NormCall, AddNormCall, AddNormAndCopyCall]):
    understands = (
        *("x", "residual", "weight", "bias", "eps", "centered", "dtype", "weight_offset"),
        *("dropout_p", "seed", "copy_dtype", *MODULATION),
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
        self.shift_shape = None if call.shift is None else call.shift.shape
        total = call.x if call.residual is None else results[1]
        saved = {"total": total, "weight": call.weight, "seed": call.seed, "gate": call.gate, "scale": call.scale}
        return results, saved | ({"x": call.x} if "gate" in self.needs else {})

    def backward(self, call: NormCall, saved: Tensors, *gradients: Any) -> Tensors:
        of_result = dict(enumerate(gradients))
        dy, d_total, dy_copy = map(of_result.get, range(3))
        if dy is None:
            dy, dy_copy = torch.zeros_like(saved["total"]) if dy_copy is None else dy_copy, None
        residual_type = type_number(saved["total"].dtype) if "gate" in self.needs else self.types.get("residual")
        shared = call.seed is None and call.gate is None and residual_type == self.types["x"]  # one serves both terms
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
            residual_dtype=None if shared else residual_type,
            weight_dtype=self.types.get("weight"),
            bias_dtype=self.types.get("bias"),
            gate=call.gate,
            scale=call.scale,
        ).run()
        found = {"x": dx, "residual": dx if shared else d_residual, "weight": d_weight, "bias": d_bias}
        return found | self._of_modulation(call, saved["total"], dy, dy_copy, d_residual)

    def _of_modulation(self, call: Any, total: Tensor, dy: Any, dy_copy: Any, d_total: Tensor) -> dict[str, Tensor]:
        """These are sums over any of the axes, which are left to Inductor."""
        found = {}
        if "gate" in self.needs:
            found["gate"] = (d_total.float() * call.x).sum_to_size(call.gate.shape)
        if self.needs & {"scale", "shift"}:
            dy = dy.float() if dy_copy is None else dy.float() + dy_copy
        if "scale" in self.needs:
            normalised = NormCall(x=total, eps=call.eps, centered=call.centered, dtype=type_number(total.dtype)).run()
            found["scale"] = (dy * normalised).sum_to_size(call.scale.shape)
        if "shift" in self.needs:
            found["shift"] = dy.sum_to_size(self.shift_shape)
        return found
