"""What every family registers alike."""

import importlib.util
import sys
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

if importlib.util.find_spec("fusedops._native") is None:
    raise ImportError(
        f"fusedops was imported from its sources in {Path(__file__).parents[2]}, which are not built. To use the "
        "installed package, run from another folder. To use these sources, run `pip install --editable .` there."
    )
importlib.import_module("fusedops._native")  # it loads the library that defines the ops, so torch has to come first

ops = torch.ops.fusedops
library = torch.library.Library("fusedops", "FRAGMENT")

VECTOR = 8  # 16-bit elements. A fast product needs rows of whole vectors: cuBLAS takes three times as long without.

AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}

# The private ops take a result's type as its index here. Exported programs store it, so the order is fixed.
TYPE_NUMBERS = (torch.float32, torch.float16, torch.bfloat16)


def type_number(dtype: torch.dtype) -> int:
    """Any other type is left for the op to refuse, by the name of the tensor that has it."""
    return TYPE_NUMBERS.index(dtype) if dtype in TYPE_NUMBERS else 0


def require_one_device(name: str, args: Iterable[Any]) -> None:
    devices = sorted({str(value.device) for value in args if isinstance(value, Tensor)})
    if len(devices) > 1:
        raise ValueError(f"{name}: the tensors are on {' and '.join(devices)}, but must be on one device")


def fake(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function that gives these ops' results their real shapes, strides and types."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        # A call with one weight still on the meta device lands here too, and must not pass for a real result.
        def checked(name: str, *args: Any) -> Any:
            require_one_device(name, args)
            if "torch._inductor.lowering" in sys.modules:  # every compile comes by here, with any backend
                importlib.import_module("fusedops.ops.ir_text")
            return function(*args)

        for name in names:
            torch.library.register_fake(f"fusedops::{name}", partial(checked, name), lib=library)
        return function

    return register


def on_autocast(name: str, device: str, function: Callable[..., Any]) -> None:
    """Runs `function` in place of the op while autocast is on, with autocast then off."""
    key = AUTOCAST_KEYS[device]
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def kernel(*args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return function(*args)

    library.impl(name, kernel, key)


def lower_precision_under_autocast(*names: str, keep: Container[str] = ()) -> None:
    """Casts these ops' floating-point tensors to autocast's type, as torch does for its own products.

    The arguments that `keep` names are passed as they are.
    """

    def cast_and_call(op: Any, device: str, *args: Any) -> Any:
        def cast(argument: Any, value: Any) -> Any:
            eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
            return value.to(torch.get_autocast_dtype(device)) if eligible and argument.name not in keep else value

        return op(*map(cast, op._schema.arguments, args))

    for name in names:
        for device in AUTOCAST_KEYS:
            on_autocast(name, device, partial(cast_and_call, getattr(ops, name).default, device))
