"""Logits that are computed only if something reads them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.internals.dispatch import no_autocast, tree_map_only
from fusedops.internals.graphs import TO_COPY
from fusedops.internals.subclasses import Wrapper, count_writes, refuse_raw_reads
from fusedops.report import Deferral

aten = torch.ops.aten
INTEGERS = {2: torch.int16, 4: torch.int32}
STALE = (
    "fusedops: these logits were not computed with the loss, and the head's {} has changed since. Read or clone them "
    "before the optimizer's step"
)


def deferring_logits(compiled: Callable[..., Any], deferrals: Sequence[Deferral]) -> Callable[..., Any]:
    """`run` takes none of the attributes of `compiled`, by one of which torch 2.10 would look through it."""

    def run(*args: Any) -> Any:
        results = list(compiled(*args))
        for head in deferrals:
            bias = None if head.bias is None else args[head.bias]
            logits = _Defer.apply(head, results[head.results[0]], args[head.weight], bias)
            for place in head.results:
                results[place] = logits
        return tuple(results)

    return run


def _logits(head: Deferral, *operands: Tensor | None) -> Tensor:
    with no_autocast():
        x, weight, bias = (each if each is None else each.to(head.product_type) for each in operands)
        logits = F.linear(x, weight, bias).to(head.result_type)  # type: ignore[arg-type]
        if head.softcap:
            return torch.tanh(logits * (head.scale / head.softcap)) * head.softcap
        return logits if head.scale == 1 else logits * head.scale


class _Defer(torch.autograd.Function):
    """Its backward has work only if the logits went into a second loss."""

    @staticmethod
    def forward(ctx: Any, head: Deferral, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(x, weight, bias)
        ctx.set_materialize_grads(False)
        recipe = _Recipe(head, x, weight, bias)
        return DeferredLogits.of(_Values(recipe.compute), (*x.shape[:-1], len(weight)), head.result_type, x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        needs = ctx.needs_input_grad[1:]
        # x may itself depend on the weight, as with tied embeddings. A view of each keeps the two apart.
        with torch.enable_grad():
            operands: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            logits = _logits(ctx.head, *operands)
        wanted = [x for x, is_needed in zip(operands, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(logits, wanted, gradient, create_graph=torch.is_grad_enabled()))
        return None, *(next(found) if is_needed else None for is_needed in needs)


class _Recipe:
    """A weight is known by its values, since an optimizer may write it without torch counting that."""

    def __init__(self, head: Deferral, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.head, self.x, self.writes = head, x.detach(), count_writes(x)
        self.layer = {"weight": weight, "bias": bias}
        self.checksums = {name: _checksum(each) for name, each in self.layer.items() if each is not None}

    def compute(self) -> Tensor:
        if count_writes(self.x) != self.writes:
            raise RuntimeError(STALE.format("input"))
        for name, before in self.checksums.items():
            now: Any = self.layer[name]
            is_alike = (now.device, now.itemsize) == (before.device, before.itemsize)
            if not (is_alike and now.untyped_storage().nbytes() and torch.equal(_checksum(now), before)):
                raise RuntimeError(STALE.format(name))
        return _logits(self.head, self.x, *self.layer.values())


def _checksum(x: Tensor) -> Tensor:
    """Of each row's bits."""
    bits = x.detach().view(INTEGERS[x.itemsize])
    return bits.reshape(len(x), -1).sum(1, dtype=bits.dtype)


class _Values:
    """A tensor and its aliases share these."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute

    @cached_property
    def tensor(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():
            return self.compute()

    def is_computed(self) -> bool:
        return "tensor" in vars(self)


def _on_values(name: str) -> Callable[..., Any]:
    """A method that would pass by the dispatcher."""
    return lambda self, *args, **kwargs: getattr(self.computed(), name)(*args, **kwargs)


class DeferredLogits(Wrapper):
    """Any op reads it, but for `detach` and a change of type, which accelerate makes to every result."""

    source: _Values

    @staticmethod
    def of(source: _Values, shape: Any, dtype: torch.dtype, device: torch.device) -> "DeferredLogits":
        logits = DeferredLogits.without_data(shape, dtype, device)
        logits.source = source
        refuse_raw_reads(logits)
        return logits

    def computed(self) -> Tensor:
        return self.source.tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if function in (aten.detach.default, aten.alias.default):
            return cls.of(args[0].source, args[0].shape, args[0].dtype, args[0].device)
        if function in (TO_COPY.default, aten.clone.default) and _can_wait(function, args[0], kwargs):
            dtype = kwargs.get("dtype") or args[0].dtype
            source = _Values(partial(_cast, args[0].source.compute, dtype))
            return cls.of(source, args[0].shape, dtype, args[0].device)
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return function(*args, **kwargs)

    data_ptr, untyped_storage, numpy, tolist = map(_on_values, ("data_ptr", "untyped_storage", "numpy", "tolist"))
    __reduce_ex__, __deepcopy__, __dlpack__ = map(_on_values, ("__reduce_ex__", "__deepcopy__", "__dlpack__"))
    __repr__ = _on_values("__repr__")  # type: ignore[assignment]


def _can_wait(function: Any, logits: DeferredLogits, options: dict[str, Any]) -> bool:
    """A clone is how one keeps logits, so it reads them. But DDP clones every result, with gradients off."""
    is_ddps = torch.distributed.is_available() and torch.distributed.is_initialized() and not torch.is_grad_enabled()
    is_copy = function is aten.clone.default or options.get("dtype") in (None, logits.dtype)
    stays = options.get("device", logits.device) == logits.device and options.keys() <= {"dtype", "device", "layout"}
    return stays and not logits.source.is_computed() and (not is_copy or (is_ddps and logits.requires_grad))


def _cast(compute: Callable[[], Tensor], dtype: torch.dtype) -> Tensor:
    return compute().to(dtype)
