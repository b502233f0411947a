"""The gradients of the products. The activation's is our kernel, and the products themselves are the library's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.ops.gradient import Gradient, Tensors
from fusedops.ops.library import native
from fusedops.ops.linear.calls import SIBLING_LAYERS, LinearCall, MatmulCall, SiblingLinearCall
from fusedops.ops.linear.training_calls import (
    ActivationBackwardCall,
    InputGradientCall,
    LinearForwardCall,
    LinearGradientsCall,
)


def addressable(x: Tensor) -> Tensor:
    """A copy, if the rows lie too far apart for the library's products."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    is_far = isinstance(span, int) and span * x.itemsize >= native.LIBRARY_REACH_BYTES and span > x.numel()
    return x.clone() if is_far else x


def as_matrix(x: Tensor) -> Tensor:
    return addressable(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _input_gradient(terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The sum of `dy @ weight` over the terms."""
    named: dict[str, Tensor] = {}
    for index, (dy, weight) in enumerate(terms):
        named |= {f"dy{index}": as_matrix(dy), f"weight{index}": addressable(weight)}
    dx = torch.mm(*named.values()) if len(terms) == 1 else InputGradientCall(**named).run()
    return dx.view(*dy.shape[:-1], dx.shape[1])


def _weight_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Laid out like the weight, which saves a copy when it is accumulated."""
    dy, x = as_matrix(dy), as_matrix(x)
    return (x.T @ dy).T if weight.stride(0) == 1 else dy.T @ x


def _layer_gradients(dy: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool, for_bias: bool) -> Any:
    """Of x, the weight and the bias, as asked. One op makes the usual set, since a step may wait for the host.

    The rest is left to ATen, whose products Inductor pads to whole vectors.
    """
    if for_weight and weight.stride(1) == 1 and all(size % native.VECTOR_ELEMENTS == 0 for size in weight.shape):
        return LinearGradientsCall(dy=dy, x=x, weight=weight if for_x else None, for_bias=for_bias).run()
    return (
        _input_gradient([(dy, weight)]) if for_x else None,
        _weight_gradient(dy, x, weight) if for_weight else None,
        as_matrix(dy).sum(0) if for_bias else None,
    )


class LinearGradient(Gradient[LinearCall], of=[LinearCall]):
    """x is saved only for a weight's gradient."""

    understands = ("x", "weight", "bias", "activation", "up_weight", "up_bias", "residual")
    takes_absent_gradients = True

    @classmethod
    def apply(cls, call: LinearCall) -> Tensor:
        """The products are results too, so that a second derivative finds its way to them, and raises."""
        return super().apply(call)[0]

    def forward(self, call: LinearCall) -> tuple[Any, Tensors]:
        if self.needs - {"residual"} and (call.activation != "none" or call.up_weight is not None):
            y, before, up = call.to(LinearForwardCall).run()
        else:
            y, before, up = call.run(), None, None
        up = None if call.up_weight is None else up
        x = call.x if self.needs & {"weight", "up_weight"} else None
        return (y, before, up), {"x": x, "weight": call.weight, "up_weight": call.up_weight, "before": before, "up": up}

    def backward(self, call: LinearCall, saved: Tensors, *gradients: Any) -> Tensors:
        if (dy := gradients[0]) is None:
            return dict.fromkeys(self.needs)
        x, weight, up_weight = saved["x"], saved["weight"], saved["up_weight"]
        for_x, for_weight, for_bias = (name in self.needs for name in ("x", "weight", "bias"))
        if saved["before"] is None:
            dx, d_weight, d_bias = _layer_gradients(dy, x, weight, for_x, for_weight, for_bias)
            return {"x": dx, "weight": d_weight, "bias": d_bias, "residual": dy}
        d_before, d_up, d_bias, d_up_bias = ActivationBackwardCall(
            dy=dy,
            before=saved["before"],
            up=saved["up"],
            activation=call.activation,
            for_bias=for_bias,
            for_up_bias="up_bias" in self.needs,
        ).run()
        if up_weight is None:
            dx, d_weight, _ = _layer_gradients(d_before, x, weight, for_x, for_weight, for_bias=False)
            return {"x": dx, "weight": d_weight, "bias": d_bias, "residual": dy}
        return {
            "x": _input_gradient([(d_before, weight), (d_up, up_weight)]) if for_x else None,
            "weight": _weight_gradient(d_before, x, weight) if for_weight else None,
            "bias": d_bias,
            "up_weight": _weight_gradient(d_up, x, up_weight) if "up_weight" in self.needs else None,
            "up_bias": d_up_bias,
            "residual": dy,
        }


class SiblingsGradient(Gradient[SiblingLinearCall], of=[SiblingLinearCall]):
    understands = ("x", *SIBLING_LAYERS)
    takes_absent_gradients = True

    def forward(self, call: SiblingLinearCall) -> tuple[Any, Tensors]:
        weights = {"weight0": call.weight0, "weight1": call.weight1, "weight2": call.weight2}
        return call.run(), {"x": call.x if self.needs & weights.keys() else None, **weights}

    def backward(self, call: SiblingLinearCall, saved: Tensors, *gradients: Any) -> Tensors:
        used = {
            index: (dy, weight)
            for index, (dy, (weight, _)) in enumerate(zip(gradients, call.layers(), strict=True))
            if dy is not None and weight is not None
        }
        found: dict[str, Any] = dict.fromkeys(self.understands)
        found["x"] = _input_gradient(list(used.values())) if "x" in self.needs and used else None
        for index, (dy, weight) in used.items():
            weight_name, bias_name = f"weight{index}", f"bias{index}"
            _, found[weight_name], found[bias_name] = _layer_gradients(
                dy, call.x, weight, False, weight_name in self.needs, bias_name in self.needs
            )
        return found


class MatmulGradient(Gradient[MatmulCall], of=[MatmulCall]):
    """For what is not a linear layer. The activation's input is worked out again, rather than kept."""

    understands = ("a", "b", "bias", "c", "alpha", "beta", "activation")

    def forward(self, call: MatmulCall) -> tuple[Any, Tensors]:
        return call.run(), call.tensors()

    def backward(self, call: MatmulCall, saved: Tensors, *gradients: Any) -> Tensors:
        a, b, dy = map(addressable, (call.a, call.b, *gradients))
        if call.activation != "none":
            before = call.replace(activation="none").run()
            dy = ActivationBackwardCall(dy=dy, before=before, activation=call.activation).run()[0]
        formulas = {
            "a": lambda: call.alpha * (dy @ b.mT),
            "b": lambda: call.alpha * (a.mT @ dy),
            "bias": lambda: dy,
            "c": lambda: call.beta * dy,
        }
        return {
            name: formula().sum_to_size(saved[name].shape) for name, formula in formulas.items() if name in self.needs
        }
