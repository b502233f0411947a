"""`fusedops.enable` and `fusedops.disable`, for code that calls plain `torch.compile`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from fusedops.internals.patches import mend_transformers, replace_default_backend, stock_backend_call
from fusedops.options import Options

_enabled: Options | None = None


def enable(**options: Any) -> None:
    """Makes every `torch.compile` that uses the default backend behave as `backend="fusedops"`, in all threads.

    The options are those of that backend, and a call's own `mode` and `options` win over them. What was compiled before
    is compiled again on its next call.
    """
    from fusedops.backend import backend  # it imports Inductor, which takes seconds

    parsed = Options.parse(options)
    mend_transformers()

    def call(wrapper: Any, module: GraphModule, inputs: Any, **rest: Any) -> Callable[..., Any]:
        def run_inductor(settings: dict[str, Any]) -> Any:
            patched = copy.copy(wrapper)
            patched.config = settings
            return stock_backend_call(patched, module, inputs, **rest)

        merged = replace(parsed, inductor=parsed.inductor | wrapper.config)
        return backend.compile(module, merged, run_inductor, expects_a_model=False)

    _switch(parsed, call)


def disable() -> None:
    """Undoes `enable`. What was compiled meanwhile is compiled again, as stock Inductor's, on its next call."""
    _switch(None, None)


def _switch(options: Options | None, call: Callable[..., Any] | None) -> None:
    global _enabled
    if options != _enabled:
        from fusedops.internals.tracing import reset_code_caches  # `enable` has imported Dynamo

        _enabled = options
        replace_default_backend(call)
        reset_code_caches()
