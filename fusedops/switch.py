"""`fusedops.enable` and `fusedops.disable`, for code that calls plain `torch.compile`.

They wrap the class through which torch.compile reaches Inductor. A global pass in Inductor's settings would not do:
from torch 2.13 those belong to one thread, and the user's next assignment would replace it.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from fusedops.options import Options
from fusedops.upstream import allow_kernel_scopes_in_checkpoints

_STOCK: Any = torch._TorchCompileInductorWrapper
_stock_call = _STOCK.__call__
_enabled: Options | None = None


def enable(**options: Any) -> None:
    """Makes every `torch.compile` that uses the default backend behave as `backend="fusedops"`, in all threads.

    The options are those of that backend, and a call's own `mode` and `options` win over them. What was compiled before
    is compiled again on its next call.
    """
    from fusedops.backend import backend  # it imports Inductor, which takes seconds

    parsed = Options.parse(options)
    allow_kernel_scopes_in_checkpoints()

    def call(wrapper: Any, module: GraphModule, inputs: Any, **rest: Any) -> Callable[..., Any]:
        def run_inductor(settings: dict[str, Any]) -> Any:
            patched = copy.copy(wrapper)
            patched.config = settings
            return _stock_call(patched, module, inputs, **rest)

        merged = replace(parsed, inductor=parsed.inductor | wrapper.config)
        return backend.compile(module, merged, run_inductor, expects_a_model=False)

    _switch(parsed, call)


def disable() -> None:
    """Undoes `enable`. What was compiled meanwhile is compiled again, as stock Inductor's, on its next call."""
    _switch(None, _stock_call)


def _switch(options: Options | None, call: Callable[..., Any]) -> None:
    global _enabled
    if options != _enabled:
        _enabled, _STOCK.__call__ = options, call
        _STOCK._dynamo_backend_init = options and staticmethod(allow_kernel_scopes_in_checkpoints)
        torch._dynamo.reset_code_caches()
