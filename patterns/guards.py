"""Dynamic values that a match takes for constants. Dynamo is told to check them only once the match is made."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.fx.experimental.symbolic_shapes import guard_scalar

# Dynamo checks a guard on every call. Nothing would check one that was added to an exported program.
may_guard = ContextVar("may_guard", default=True)
_pending: ContextVar[list[Any] | None] = ContextVar("pending_guards", default=None)


def assumed(symbolic: Any) -> Any:
    """What a SymInt, SymFloat or SymBool is in this call, or None if no guard could keep it so."""
    if not may_guard.get() or not symbolic.node.has_hint():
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
