"""Contenders compile side by side, but the card has room for only one's training step."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
from torch._functorch import config


@contextmanager
def card_to_itself(lock_path: str) -> Iterator[None]:
    """Holds the lock, except while Dynamo compiles. The backward compiles then too, before any activation is held."""
    with open(lock_path, "w") as lock, config.patch(force_non_lazy_backward_lowering=True):

        def release(compiling: CallbackArgs) -> None:
            if compiling.callback_trigger == CallbackTrigger.DYNAMO:
                fcntl.flock(lock, fcntl.LOCK_UN)

        def take(*_: object) -> None:
            fcntl.flock(lock, fcntl.LOCK_EX)

        take()
        callback_handler.register_start_callback(release)
        callback_handler.register_end_callback(take)
        try:
            yield
        finally:
            callback_handler.remove_start_callback(release)
            callback_handler.remove_end_callback(take)
