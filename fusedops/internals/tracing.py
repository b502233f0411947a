"""Dynamo and fake tensors. Importing this takes seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import reset_code_caches
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing, graph_break_reasons
from torch._guards import CompileContext, TracingContext
from torch._subclasses.fake_tensor import (
    FakeTensor,
    disable_fake_tensor_cache,
    maybe_get_fake_mode,
    unset_fake_temporarily,
)

__all__ = [
    "FakeTensor",
    "disable_fake_tensor_cache",
    "dynamo_config",
    "enable_python_dispatcher",
    "graph_break_reasons",
    "maybe_get_fake_mode",
    "reset_code_caches",
    "unset_fake_temporarily",
]

no_saved_tensor_hooks = _disable_saved_tensors_hooks_during_tracing


def is_dynamos_own(error: Exception) -> bool:
    """Whether this is one of the exceptions that Dynamo uses for control flow, which must reach it."""
    return type(error).__module__ == torch._dynamo.exc.__name__


def is_first_compile() -> bool:
    """Of the function that is being compiled."""
    compile_id = CompileContext.current_compile_id()
    return compile_id is None or not compile_id.frame_compile_id


def compiled_code() -> CodeType:
    """Of the function that is being compiled."""
    return TracingContext.get().traced_code[0]


@contextmanager
def tracing_under(mode: Any) -> Iterator[None]:
    """Enters a fake mode, by default the backend's. torch 2.10 must not find another in the context meanwhile."""
    context = TracingContext.get()
    backends: Any = context.fake_mode
    context.fake_mode = mode = mode or backends
    try:
        with mode:
            yield
    finally:
        context.fake_mode = backends
