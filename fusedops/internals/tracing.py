"""Dynamo and fake tensors. Importing this takes seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, takewhile
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import reset_code_caches
from torch._dynamo.source import CallMethodItemSource, FloatTensorSource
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

# The wrappers that stand between `torch.compile` and a model, and only hand its results on.
_WRAPPERS = ("_dynamo", "nn/modules/module.py", "nn/parallel/distributed.py", "utils/_contextlib.py", "amp")
PASSING_ON = (*(str(Path(torch.__file__).parent / name) for name in _WRAPPERS), str(Path(__file__).parents[1]) + "/")


def is_dynamos_own(error: Exception) -> bool:
    """Whether this is one of the exceptions that Dynamo uses for control flow, which must reach it."""
    return type(error).__module__ == torch._dynamo.exc.__name__


def guard_floats_as_floats() -> None:
    """Before torch 2.13, a second guard on each dynamic float makes a tensor of it on every call, only to read it back.

    Under `dynamic=True` that is every float of the model, and takes longer than all the other guards together.
    """
    mode: Any = TracingContext.get().fake_mode
    fakes = getattr(mode.shape_env, "tracked_fakes", None) or []
    plain = {each.source for each in fakes}

    def repeats_one(source: Any) -> bool:
        is_read_back = isinstance(source, CallMethodItemSource) and isinstance(source.base, FloatTensorSource)
        return is_read_back and source.base.base in plain

    fakes[:] = [each for each in fakes if not repeats_one(each.source)]


def is_first_compile() -> bool:
    """Of the function that is being compiled."""
    compile_id = CompileContext.current_compile_id()
    return compile_id is None or not compile_id.frame_compile_id


def compiled_code() -> CodeType:
    """Of the function that is being compiled."""
    return TracingContext.get().traced_code[0]


def returns_to_the_user() -> bool:
    """Whether the results of the function that is being compiled are those of the call that the user compiled.

    After a graph break Dynamo compiles each function that it meets by itself, and its caller reads the results.
    """
    stack = (frame.f_code for frame, _ in walk_stack(None))
    callers = list(takewhile(lambda code: code.co_name != "compile_wrapper", stack))
    hooks = [i for i, code in enumerate(callers) if code.co_filename == torch._dynamo.convert_frame.__file__]
    if not hooks:
        return False
    calls = pairwise([compiled_code(), *callers[hooks[-1] + 1 :]])
    return all(is_resumption(callee) or caller.co_filename.startswith(PASSING_ON) for callee, caller in calls)


def is_resumption(code: CodeType) -> bool:
    """Whether it is the rest of a function after a graph break. That function returns what it returns."""
    return code.co_name.startswith("torch_dynamo_resume")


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
