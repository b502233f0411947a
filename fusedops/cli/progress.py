"""Shows that a long step is still running."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """A line on standard error that gains a dot each second."""
    done, start = threading.Event(), time.perf_counter()

    def tick() -> None:
        while not done.wait(1):
            print(end=".", file=sys.stderr, flush=True)

    print(doing, end=" ", file=sys.stderr, flush=True)
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        print(f" {time.perf_counter() - start:.1f} s", file=sys.stderr)
