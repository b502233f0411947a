"""How the ops meet autograd.

A public op turns to a function here when it needs a gradient. A private op does not even check, since that would cost
more than its call. Each has a twin instead, a function with its signature, which the rewrite puts in training graphs.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops.ops.registry import library, ops
from fusedops.ops.sharding import call_on_shards, has_shards

Function = Callable[..., Any]
TWINS: dict[Any, Function] = {}
SEEDS = 2**62


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)


def refuse_transforms(name: str, args: Sequence[Any]) -> None:
    """Forward-mode AD would otherwise get a tangent of zeros."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in args if isinstance(x, Tensor)
    ):
        raise NotImplementedError(f"fusedops.{name} has no forward-mode derivative")
    if torch._C._are_functorch_transforms_active() and needs_gradient(*args):
        raise NotImplementedError(f"fusedops.{name} has no gradient under torch.func: use backward() or autograd.grad")


def draw_seed(like: Tensor, dropout_p: float) -> Tensor | None:
    """From torch's generator, so that `manual_seed`, checkpointing and CUDA graphs treat it as any other draw."""
    return torch.randint(SEEDS, (1,), device=like.device) if dropout_p else None


def gradient_of(name: str) -> Callable[[Function], Function]:
    """The function runs in place of this public op, with all its arguments, if one needs a gradient.

    It also runs under dropout, so that a tracer sees the draw.
    """
    op = getattr(ops, name).default
    schema = op._schema.arguments
    defaults = [argument.default_value for argument in schema]
    rate = next((index for index, argument in enumerate(schema) if argument.name == "dropout_p"), len(schema))

    def register(function: Function) -> Function:
        def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
            refuse_transforms(name, args)
            if keys.has(torch._C.DispatchKey.Python) and has_shards(args):
                return call_on_shards(op, *args, *defaults[len(args) :])
            if needs_gradient(*args) or any(0 < p <= 1 for p in args[rate : rate + 1]):
                return function(*args, *defaults[len(args) :])
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

        library.impl(name, kernel, "Autograd", with_keyset=True)
        return function

    return register


def twin_of(name: str) -> Callable[[Function], Function]:
    """Registers the differentiable form of a private op. Where nothing needs a gradient, the op itself runs."""
    op = getattr(ops, name).default

    def register(function: Function) -> Function:
        @wraps(function)
        def twin(*args: Any) -> Any:
            return function(*args) if needs_gradient(*args) else op(*args)

        TWINS[op] = twin
        return twin

    return register


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_sources: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "fusedops' ops have no second derivative: use PyTorch's own where a gradient is differentiated again"
        )


def first_derivative(backward: Function) -> Function:
    """Calls `backward(ctx, saved_tensors, *gradients)`, and pads its results with None.

    Under `create_graph` each result is tied to all that it came from, by a step that raises when it is differentiated.
    """

    def checked(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad(), torch._C._DisableAutocast():
            results = backward(ctx, saved, *gradients)
        if torch.is_grad_enabled():
            results = [x if x is None else _NoSecondDerivative.apply(x, *saved, *gradients) for x in results]
        wanted = (x if needed else None for x, needed in zip(results, ctx.needs_input_grad, strict=False))
        return *wanted, *[None] * (len(ctx.needs_input_grad) - len(results))

    return checked
