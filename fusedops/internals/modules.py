"""`nn.Module`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules import module as everywhere

REPLICATE = "_replicate_for_data_parallel"  # the method with which `nn.DataParallel` copies a module's attributes


def forward_hooks(model: nn.Module) -> Iterator[Callable[..., Any]]:
    """All that a call of the model may run."""
    yield from everywhere._global_forward_pre_hooks.values()
    yield from everywhere._global_forward_hooks.values()
    for module in model.modules():
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def own_forward_hooks(module: Any) -> dict[int, Any]:
    """By their handles' numbers."""
    return module._forward_hooks
