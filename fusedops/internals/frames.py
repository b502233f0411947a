"""Compiles a function under settings of our own. Importing this takes seconds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch._dynamo import maybe_mark_dynamic
from torch.fx.experimental import _config

__all__ = ["maybe_mark_dynamic"]

compiler_config: Any = torch.compiler.config
shape_config: Any = _config
Setting = Callable[[CodeType], AbstractContextManager[object]]


def compile_under(setting: Setting, function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, with `setting(code)` entered for each compile, and so at no cost to a call that needs none.

    Dynamo holds its lock meanwhile. Before torch 2.13 its settings belong to the whole process.
    """
    context: Any = torch._dynamo.optimize(backend)
    if callback := getattr(context, "callback", None):  # TORCHDYNAMO_DISABLE leaves none
        callback._torchdynamo_orig_backend = _Converter(callback._torchdynamo_orig_backend, setting)
    return context(function)


class _Converter:
    def __init__(self, inner: Any, setting: Setting) -> None:
        self.inner, self.setting = inner, setting
        self._torchdynamo_orig_backend = inner._torchdynamo_orig_backend  # C++ looks for it in `__dict__`

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        with self.setting(frame.f_code):
            return self.inner(frame, *args, **kwargs)

    def _clone_with_backend(self, backend: Any) -> "_Converter":
        """DDP's backend would cut the graph at each bucket of gradients. That parts the head from its loss and the mask
        from its readers, and with dynamic sizes Inductor cannot compile every piece.
        """
        return self
