"""Error and time, as the command line and the benchmarks report them."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fusedops import _native

ROUNDS = 7
ROUND_SECONDS = 0.1


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """The norm of the difference, over the norm of the exact result."""
    return float((actual.double() - exact.double()).norm() / exact.double().norm())


def round_milliseconds(step: Callable[[], object], device: torch.device) -> float:
    """Wall time a step, the host's share included, over enough steps in a row to fill one round."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / count

    single = timed(1)
    return 1e3 * (single if single > ROUND_SECONDS else timed(int(ROUND_SECONDS / single)))


def median_of_turns(timers: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The contenders take turns, and go first in turn, so that heat and clocks treat them alike."""
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(timers[name]())
    return {name: statistics.median(each) for name, each in times.items()}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({_native.cpu_instruction_set()}, {torch.get_num_threads()} threads)"


class _Clock:
    """A streamer for `generate`, which hands it each token as soon as the host has it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def token_milliseconds(generate: Callable[..., object]) -> float:
    """The median wall time between tokens, which leaves out the prompt and the recording of a CUDA graph."""
    clock = _Clock()
    generate(streamer=clock)
    return 1e3 * statistics.median(after - before for before, after in itertools.pairwise(clock.times[1:]))


def first_token_milliseconds(generate: Callable[..., object]) -> float:
    """From the call until the host has the first new token."""
    clock, start = _Clock(), time.perf_counter()
    generate(streamer=clock, max_new_tokens=2)
    return 1e3 * (clock.times[1] - start)
