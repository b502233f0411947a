"""A way round a fault in another library, which would otherwise keep our backend from seeing a model."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any


def allow_kernel_scopes_in_checkpoints() -> None:
    """From transformers 5.27 each attention sets a variable of the `kernels` package, and puts it back as it returns.

    Dynamo takes that for a side effect, which it refuses in a checkpoint, and so runs every checkpointed layer eagerly.
    """
    if scope := getattr(sys.modules.get("kernels._internals.layer.layer"), "CompileableContextVar", None):
        _allow_side_effects(scope)


@cache
def _allow_side_effects(scope: Any) -> None:
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked

    def allowed(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: unchecked(method, *args)

    scope.set, scope.reset = allowed(scope.set), allowed(scope.reset)
