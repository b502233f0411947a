"""Dynamic values that a match takes for constants. Dynamo is told to check them only once the match is made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols, guard_scalar

from fusedops.internals.tracing import is_first_compile

# Dynamo checks a guard on every call. Nothing would check one that was added to an exported program.
may_guard = ContextVar("may_guard", default=True)
_pending: ContextVar[list[Any] | None] = ContextVar("pending_guards", default=None)
_may_assume: ContextVar[Callable[[Any, ShapeEnv], bool]] = ContextVar("may_assume", default=lambda *_: True)


def assumed(symbolic: Any) -> Any:
    """What a SymInt, SymFloat or SymBool is in this call, or None if no guard could keep it so."""
    if not may_guard.get() or not symbolic.node.has_hint():
        return None
    if not all(_may_assume.get()(symbol, symbolic.node.shape_env) for symbol in symbolic.node.expr.free_symbols):
        return None
    pending = _pending.get()
    if pending is None:
        return guard_scalar(symbolic)
    pending.append(symbolic)
    return symbolic.node.hint


@contextmanager
def tentative_guards() -> Iterator[None]:
    """What is assumed inside is forgotten if the block raises."""
    pending: list[Any] = []
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)
    for symbolic in pending:
        assumed(symbolic)


@contextmanager
def assuming_only_settings(size: Any, once: bool = True) -> Iterator[None]:
    """Inside, only this size and the model's own floats count as constants. An argument or a length does not.

    `dynamic=True` makes a symbol of every float that a module holds. With `once`, such a float is a constant only in a
    function's first compile, so that one which does change costs one more.
    """
    is_first = is_first_compile()

    def is_setting(symbol: Any, shapes: ShapeEnv) -> bool:
        if symbol.is_integer:
            return symbol in free_symbols(size)
        origin = shapes.var_to_sources[symbol][0].guard_source
        return (origin.is_unspecialized_nn_module() or not origin.is_local()) and (is_first or not once)

    token = _may_assume.set(is_setting)
    try:
        yield
    finally:
        _may_assume.reset(token)
