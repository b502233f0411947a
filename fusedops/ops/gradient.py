"""Gradients of typed calls. They name the tensors that they save, and the ones that they differentiate."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, Generic, NoReturn

import torch
from torch import Tensor

from fusedops.internals.dispatch import no_autocast
from fusedops.ops.call import DECLARED, C, Call
from fusedops.ops.library import native, ops
from fusedops.ops.registration import needs_gradient
from fusedops.refusal import UnknownArgument

Tensors = Mapping[str, Any]


class Gradient(Generic[C]):
    """One instance serves one call, from its forward to its backward. It may keep anything on itself but a tensor."""

    understands: ClassVar[tuple[str, ...]]  # a call with any other argument set raises
    takes_absent_gradients: ClassVar = False  # then an unused result's gradient is None, rather than zeros
    function: ClassVar[Any]

    def __init_subclass__(cls, of: Iterable[type[Call]] = ()) -> None:
        cls.function = type(cls.__name__.removesuffix("Gradient"), (_Function,), {})
        for kind in of:
            kind.gradient = cls

    def __init__(self, needs: set[str]) -> None:
        self.needs = needs  # the arguments whose gradients are wanted

    @classmethod
    def apply(cls, call: C) -> Any:
        call.require_only(*cls.understands)
        tensors = call.tensors()
        results = cls.function.apply((cls, call, list(tensors)), *tensors.values())[:-1]
        return results[0] if len(results) == 1 else results

    def forward(self, call: C) -> tuple[Any, Tensors]:
        """The results, and the tensors to save."""
        raise NotImplementedError

    def backward(self, call: C, saved: Tensors, *gradients: Any) -> Tensors:
        """An entry for each argument in `needs`. Of the call's tensors, those that were not saved are None."""
        raise NotImplementedError


def differentiable_call(op_name: str, *args: Any) -> Any:
    """What the rewrite puts in a training graph in place of a private op. AOTAutograd traces through it."""
    call = DECLARED[getattr(ops, op_name).default].bind(*args)
    return call.with_gradient() if needs_gradient(*args) else call.run()


def draw_seed(like: Tensor, dropout_p: float) -> Tensor | None:
    """From torch's generator, so that `manual_seed`, checkpointing and CUDA graphs treat it as any other draw."""
    return torch.randint(native.SEEDS, (1,), device=like.device) if dropout_p else None


def _layouts_to_keep(call: Call, names: Iterable[str]) -> dict[str, Tensor]:
    """On the CPU, torch's BatchNorm misreads a batch of 1 whose gradient is laid out otherwise than its input.

    Inductor never calls that kernel, and chooses layouts itself.
    """
    return {name: torch.empty_like(x, device="meta") for name in names if type(x := getattr(call, name)) is Tensor}


def _laid_out(gradient: Tensor | None, like: Tensor) -> Tensor | None:
    if gradient is None or gradient.shape != like.shape:
        return gradient
    if all(size == 1 or a == b for size, a, b in zip(like.shape, like.stride(), gradient.stride(), strict=True)):
        return gradient
    return gradient.new_empty_strided(like.shape, like.stride()).copy_(gradient)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: tuple[type[Gradient[Any]], Call, list[str]], *tensors: Tensor) -> Any:
        kind, call, ctx.names = request
        ctx.gradient = kind({name for index, name in enumerate(ctx.names, 1) if ctx.needs_input_grad[index]})
        ctx.layouts = _layouts_to_keep(call, ctx.gradient.needs) if tensors[0].is_cpu else {}
        results, saved = ctx.gradient.forward(call)
        ctx.call, ctx.saved_names = call.replace(**dict.fromkeys(ctx.names)), list(saved)
        # A saved result leads autograd back to every input, so a second derivative raises for unsaved ones too.
        is_tied = all(saved.get(name) is not None for name in ctx.gradient.needs)
        tie = None if is_tied else tensors[0].new_empty(0, dtype=torch.float32)
        ctx.save_for_backward(*saved.values(), tie)
        ctx.set_materialize_grads(not kind.takes_absent_gradients)
        return *(results if isinstance(results, tuple | list) else [results]), tie

    @staticmethod
    def backward(ctx: Any, *outer: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients, sources, needs = outer[:-1], ctx.saved_tensors, ctx.gradient.needs
        saved = dict(zip(ctx.saved_names, sources[:-1], strict=True))
        call = ctx.call.replace(**{name: saved[name] for name in ctx.names if name in saved})
        creates_graph = torch.is_grad_enabled()
        with torch.no_grad() if creates_graph else nullcontext(), no_autocast():
            found = ctx.gradient.backward(call, saved, *gradients)
        for name in needs - found.keys():
            raise UnknownArgument(call.op_name, name)
        found = {**found, **{name: _laid_out(found[name], like) for name, like in ctx.layouts.items()}}
        results = [found[name] if name in needs else None for name in ctx.names]
        if creates_graph:
            results = [x if x is None else _NoSecondDerivative.apply(x, *sources, *gradients) for x in results]
        return None, *results


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to all that it came from, by a step that raises when it is differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_sources: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "fusedops' ops have no second derivative: use PyTorch's own where a gradient is differentiated again"
        )
