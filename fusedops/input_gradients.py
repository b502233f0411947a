"""With checkpointing, transformers and peft make a frozen embedding's output require a gradient, from a hook.

Dynamo breaks the graph at its `requires_grad_()`. Adding a zero that requires a gradient has the same effect on all
that follows, and can be traced.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.compiler import is_optimizing
from fusedops.internals.huggingface import is_input_gradient_hook
from fusedops.internals.modules import own_forward_hooks


def make_hooks_traceable(model: nn.Module) -> None:
    """Each new hook keeps the old one's place, so that its handle still removes it."""
    if not any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        return
    for module in model.modules():
        if (weight := next(module.parameters(), None)) is None:
            continue
        for key, hook in (hooks := own_forward_hooks(module)).items():
            is_ours = getattr(hook, "func", None) is _require_gradient
            if is_input_gradient_hook(hook) or (is_ours and hook.args[0].device != weight.device):
                with torch.inference_mode(False):
                    zero = torch.tensor(-0.0, device=weight.device, requires_grad=True)
                hooks[key] = partial(_require_gradient, zero)


def _require_gradient(zero: Tensor, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    if not (torch.compiler.is_dynamo_compiling() and is_optimizing()):
        return output.requires_grad_(True)
    if not torch.is_grad_enabled() or output.requires_grad:
        return output
    return output + zero.expand(output.shape[-1:])  # else one block of a GPU would sum all of its gradient
