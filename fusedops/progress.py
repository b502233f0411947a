"""Shows that a long step is still running."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress(doing: str, after: float = 0.0) -> Iterator[None]:
    """A line on standard error that gains a dot each second. A step that ends within `after` seconds shows none."""
    done, start = threading.Event(), time.perf_counter()

    def show() -> None:
        if after and done.wait(after):
            return
        print(doing, end=" ", file=sys.stderr, flush=True)
        while not done.wait(1):
            print(end=".", file=sys.stderr, flush=True)
        print(f" {time.perf_counter() - start:.1f} s", file=sys.stderr)

    ticker = threading.Thread(target=show, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
