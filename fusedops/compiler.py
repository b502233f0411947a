"""How `optimize` compiles a function: once for all sizes, and with guards on everything that a user may change."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from fusedops.backend import backend
from fusedops.internals.frames import compile_under, compiler_config, shape_config
from fusedops.internals.inductor import compile_fx
from fusedops.internals.patches import mend_transformers, warn_while_tracing
from fusedops.internals.tracing import compiled_code, dynamo_config
from fusedops.internals.weight_guards import THOROUGH_GUARDS
from fusedops.options import Options
from fusedops.patterns.capture.retrace import is_broken_off
from fusedops.progress import progress

QUIET_SECONDS = 2.0

Compiled = Callable[..., Any]
# Is told of a graph, and whether that is all of the function. Returns what to wrap its compiled code in.
Watcher = Callable[[GraphModule, bool], Callable[[Compiled], Compiled]]

_serials = count()
_is_optimizing = ContextVar("is_optimizing", default=False)


@torch.compiler.assume_constant_result
def is_optimizing() -> bool:
    """Whether the compile that is under way is one of `optimize`'s."""
    return _is_optimizing.get()


def compile_function(
    function: Any,
    name: str,
    options: Options,
    varying: str = "",
    watcher: Watcher | None = None,
    prepare: Callable[[], None] = lambda: None,
) -> Compiled:
    """Sizes and integers are dynamic from the first call on where Dynamo's name for them matches `varying`.

    `prepare` runs before each compile. Dynamo keeps it for good, so it must not hold the model.
    """
    # Dynamo files graphs, their limit and the sizes that it has seen under the code and its name. Ours share none.
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serials)}")
    mend_transformers()
    warn_while_tracing(is_optimizing)
    setting = partial(_compiling, code, name, varying, prepare)
    own, ours = FunctionType(code, function.__globals__), _Backend(code, name, options, watcher)
    return compile_under(setting, own, ours)


@contextmanager
def _compiling(entry: CodeType, name: str, sources: str, prepare: Callable[[], None], code: CodeType) -> Iterator[None]:
    """`dynamic=True` would also make a symbol of each float in the model, and trace it all twice to undo that.

    So it is kept for the frames that a graph break leaves, whose arguments have other names.
    """
    prepare()
    with (
        compiler_config.patch(dynamic_sources=sources if code is entry else ""),
        shape_config.patch(use_duck_shape=False),
        dynamo_config.patch(
            assume_static_by_default=code is entry,
            recompile_limit=dynamo_config.accumulated_recompile_limit,
            skip_nnmodule_hook_guards=False,
        ),
        dynamo_config.patch(THOROUGH_GUARDS),
        progress(f"fusedops: compiling {name}", QUIET_SECONDS) if sys.stderr and sys.stderr.isatty() else nullcontext(),
    ):
        token = _is_optimizing.set(True)
        try:
            yield
        finally:
            _is_optimizing.reset(token)


@dataclass(eq=False)
class _Backend:
    """Dynamo keeps every backend for good, so this one must not hold the model."""

    entry: CodeType
    name: str
    options: Options
    watcher: Watcher | None

    __name__ = "fusedops"
    reset = staticmethod(backend.reset)

    def __call__(self, module: GraphModule, inputs: Sequence[Any]) -> Compiled:
        is_whole = compiled_code() is self.entry and not is_broken_off(module)
        options = replace(self.options, defers_logits=is_whole)
        if options.skip_padding and not is_whole:
            options = replace(options, skip_padding=False)
            warnings.warn(
                f"fusedops computes the padding in {self.name}, despite skip_padding, because its graph is cut, and "
                "what follows may read padded rows: fusedops.explain shows where; FSDP2 cuts it at every layer",
                stacklevel=1,
            )
        wrap = self.watcher(module, is_whole) if self.watcher else None
        compiled = backend.compile(
            module, options, lambda settings: compile_fx(module, inputs, config_patches=settings), is_whole
        )
        return wrap(compiled) if wrap else compiled
