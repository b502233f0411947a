"""The gradients of the products."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusedops.ops.call import C
from fusedops.ops.gradient import Gradient, Tensors
from fusedops.ops.library import native, type_number
from fusedops.ops.linear.adapters import AdapterGradients
from fusedops.ops.linear.calls import (
    ADAPTERS,
    SIBLING_LAYERS,
    LinearCall,
    LinearRotaryCall,
    MatmulCall,
    SiblingLinearCall,
    Siblings,
)
from fusedops.ops.linear.matrices import addressable, as_matrix
from fusedops.ops.linear.training_calls import (
    ActivationBackwardCall,
    InputGradientCall,
    LinearForwardCall,
    LinearGradientsCall,
)
from fusedops.ops.rotary.calls import RotaryCall


def _input_gradient(terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """The sum of `dy @ weight` over the terms. It has the first dy's leading axes."""
    named: dict[str, Tensor] = {}
    for index, (dy, weight) in enumerate(terms):
        named |= {f"dy{index}": as_matrix(dy), f"weight{index}": addressable(weight)}
    dx = torch.mm(*named.values()) if len(terms) == 1 else InputGradientCall(**named).run()
    return dx.view(*terms[0][0].shape[:-1], dx.shape[1])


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


class _LayersGradient(Gradient[C]):
    """Of layers that read one x, which is saved only for the gradient of a weight or an adapter."""

    layers: ClassVar[Sequence[tuple[str, str]]]  # the names of each weight and its bias
    takes_absent_gradients = True

    def start(self, call: Any) -> tuple[Any, dict[str, Any]]:
        """The call to run, and the tensors to save."""
        self.adapters = AdapterGradients(self.needs)
        weights = {name: getattr(call, name) for name, _ in self.layers}
        saved = {"x": call.x if self.needs & weights.keys() else None, **weights}
        call, more = self.adapters.forward(call)
        return call, saved | more

    def through_products(self, saved: Tensors, dys: Sequence[Tensor | None], sums_biases: bool = True) -> Tensors:
        found: dict[str, Any] = dict.fromkeys(self.needs & {"x", *ADAPTERS, *chain(*self.layers)})
        used = {
            index: dy for index, dy in enumerate(dys) if dy is not None and saved[self.layers[index][0]] is not None
        }
        terms = [(dy, saved[self.layers[index][0]]) for index, dy in used.items()]
        terms += self.adapters.backward(saved, used, found)
        if "x" in self.needs and len(terms) > 1:
            found["x"] = _input_gradient(terms)
        for index, dy in used.items():
            (weight, bias), for_x = self.layers[index], "x" in self.needs and len(terms) == 1
            dx, found[weight], found[bias] = _layer_gradients(
                dy, saved["x"], saved[weight], for_x, weight in self.needs, sums_biases and bias in self.needs
            )
            if for_x:
                found["x"] = dx
        return found


class LinearGradient(_LayersGradient[LinearCall], of=[LinearCall]):
    layers = (("weight", "bias"), ("up_weight", "up_bias"))
    understands = ("x", *chain(*layers), "activation", "residual", *ADAPTERS)

    @classmethod
    def apply(cls, call: LinearCall) -> Tensor:
        """The products are results too, so that a second derivative finds its way to them, and raises."""
        return super().apply(call)[0]

    def forward(self, call: LinearCall) -> tuple[Any, Tensors]:
        call, saved = self.start(call)
        if self.needs - {"residual"} and (call.activation != "none" or call.up_weight is not None):
            y, before, up = call.to(LinearForwardCall).run()
        else:
            y, before, up = call.run(), None, None
        up = None if call.up_weight is None else up
        return (y, before, up), saved | {"before": before, "up": up}

    def backward(self, call: LinearCall, saved: Tensors, *gradients: Any) -> Tensors:
        if (dy := gradients[0]) is None:
            return dict.fromkeys(self.needs)
        if saved["before"] is None:
            return {**self.through_products(saved, [dy]), "residual": dy}
        d_before, d_up, d_bias, d_up_bias = ActivationBackwardCall(
            dy=dy,
            before=saved["before"],
            up=saved["up"],
            activation=call.activation,
            for_bias="bias" in self.needs,
            for_up_bias="up_bias" in self.needs,
        ).run()
        found = self.through_products(saved, [d_before, d_up], sums_biases=False)
        return {**found, "bias": d_bias, "up_bias": d_up_bias, "residual": dy}


class SiblingsGradient(_LayersGradient[Siblings], of=[SiblingLinearCall]):
    layers = tuple(zip(SIBLING_LAYERS[::2], SIBLING_LAYERS[1::2], strict=True))
    understands: ClassVar[tuple[str, ...]] = ("x", *SIBLING_LAYERS, *ADAPTERS)

    def forward(self, call: Any) -> tuple[Any, Tensors]:
        call, saved = self.start(call)
        return call.run(), saved

    def backward(self, call: Any, saved: Tensors, *gradients: Any) -> Tensors:
        return self.through_products(saved, gradients)


class LinearRotaryGradient(SiblingsGradient, of=[LinearRotaryCall]):
    """For q and k from weights of their own, and tables that are not learned."""

    understands = (*SiblingsGradient.understands, "cos", "sin", "q_heads", "k_heads", "interleaved")
    takes_absent_gradients = False

    def forward(self, call: Any) -> tuple[Any, Tensors]:
        if call.weight1 is None:
            raise NotImplementedError("_linear_rotary has no gradient without a weight1")
        results, saved = super().forward(call)
        return results, {**saved, "cos": call.cos, "sin": call.sin}

    def backward(self, call: Any, saved: Tensors, *gradients: Any) -> Tensors:
        (dq, dk, dv), dtype = gradients, type_number(gradients[0].dtype)
        dq, dk = RotaryCall(
            q=dq.unflatten(2, (call.q_heads, -1)),
            k=dk.unflatten(2, (call.k_heads, -1)),
            cos=call.cos.unsqueeze(2),
            sin=-call.sin.unsqueeze(2),
            interleaved=call.interleaved,
            q_dtype=dtype,
            k_dtype=dtype,
        ).run()
        return self.through_products(saved, [dq.flatten(2), dk.flatten(2), dv])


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
