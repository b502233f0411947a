"""Which modules of an object its usual methods call.

It imports no library that the user has not, and so lies outside `fusedops.hf`, which imports transformers.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from fusedops.internals.modules import uncompiled

# What `generate()`, `encode()`, `decode()` and the like call directly, whether it is a model of its own or not.
ENTRANCES = {"encoder", "decoder"}


def _is_a(thing: object, library: str, name: str) -> bool:
    """`library` is the module that defines the class, so nothing can be one unless that has been imported."""
    return library in sys.modules and isinstance(thing, getattr(sys.modules[library], name))


def _is_model(module: nn.Module) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel") or _is_a(
        module, "diffusers.models.modeling_utils", "ModelMixin"
    )


def _is_diffusion_pipeline(thing: object) -> bool:
    return _is_a(thing, "diffusers.pipelines.pipeline_utils", "DiffusionPipeline")


def generates(module: nn.Module) -> bool:
    return _is_a(module, "transformers.generation.utils", "GenerationMixin")


def roots(thing: Any, caller: str) -> list[nn.Module]:
    if _is_diffusion_pipeline(thing):
        held = list(thing.components.values())
    elif _is_a(thing, "transformers.pipelines.base", "Pipeline"):
        held = list(vars(thing).values())
    else:
        held = [thing]
    if not (modules := [each for each in held if isinstance(each, nn.Module)]):
        raise TypeError(
            f"fusedops.{caller} takes a torch.nn.Module, or a pipeline of transformers or diffusers, not a "
            f'{type(thing).__name__}: for a function, use torch.compile(function, backend="fusedops")'
        )
    return modules


def find(thing: Any, caller: str) -> dict[nn.Module, bool]:
    """Each module to compile, and whether its output may feed another."""
    found: dict[nn.Module, bool] = {}
    tops = roots(thing, caller)
    if any(uncompiled(top) is not top for top in tops):
        raise TypeError(f"fusedops.{caller} compiles the model itself: pass it as it was before torch.compile")
    for top in tops:
        found |= dict.fromkeys(_inner_parts(top), True)
    for top in tops:
        if _has_forward(top):
            found[top] = len(tops) > 1 or _is_diffusion_pipeline(thing)
            if (backbone := _backbone(top)) in found:
                found[backbone] = found[top]
    return found


def _backbone(top: Any) -> Any:
    """Of a language model. A trainer with a head of its own calls it directly, and that head reads each token alone."""
    model = top.get_base_model() if _is_a(top, "peft.peft_model", "PeftModel") else top
    return model.base_model if generates(model) and _is_model(model) and not model.config.is_encoder_decoder else None


def _inner_parts(module: nn.Module, is_called: bool = False) -> Iterator[nn.Module]:
    """`is_called`: the module lies inside a forward. If not, as in a `ModuleDict`, its children are called singly."""
    is_called = is_called or _has_forward(module)
    for name, child in module.named_children():
        is_entrance = not is_called or _is_model(child) or (name in ENTRANCES and _is_model(module))
        if is_entrance and _has_forward(child):
            yield child
        yield from _inner_parts(child, is_called)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)
