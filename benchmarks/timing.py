"""Times kernels without the host's launch cost, and without help from a warm L2."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.cli.measure import median_of_turns

Inputs = Sequence[Tensor]
BEYOND_L2 = 200e6  # bytes
REST_SECONDS = 0.02  # lets a card at its power limit recover, so that no contender pays for the one before


def input_sets(make: Callable[[], Inputs]) -> list[Inputs]:
    """Enough sets of inputs that none is still in L2 when its turn comes again."""
    first = make()
    count = 1 + int(BEYOND_L2 / sum(x.nbytes for x in first)) if first[0].is_cuda else 1
    return [first, *(make() for _ in range(min(count, 32) - 1))]


class Backward:
    """Runs a function once for each set of inputs, and from then on only its backward."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._graphs: dict[Tensor, tuple[Tensor, list[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *arguments, outer = inputs
        if outer not in self._graphs:
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in arguments]
                self._graphs[outer] = self._function(*leaves), leaves
        return torch.autograd.grad(*self._graphs[outer], outer, retain_graph=True)


def _gpu_timer(function: Callable[..., Any], sets: list[Inputs]) -> Callable[[], float]:
    graph, start, end = torch.cuda.CUDAGraph(), torch.cuda.Event(True), torch.cuda.Event(True)
    calls = sets * max(1, 8 // len(sets))
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = [function(*inputs) for inputs in calls]  # held, so that each call writes memory of its own

    def timer() -> float:
        time.sleep(REST_SECONDS)
        graph.replay()  # keeps the card busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(results)

    return timer


def _cpu_timer(function: Callable[..., Any], sets: list[Inputs]) -> Callable[[], float]:
    def timer() -> float:
        start = time.perf_counter()
        function(*sets[0])
        return (time.perf_counter() - start) * 1e6

    return timer


def microseconds(contenders: Mapping[str, Callable[..., Any]], sets: list[Inputs]) -> dict[str, float]:
    """Each contender's median time for one call."""
    make_timer = _gpu_timer if sets[0][0].is_cuda else _cpu_timer
    for function, inputs in itertools.product(contenders.values(), sets):
        function(*inputs)
    return median_of_turns({name: make_timer(function, sets) for name, function in contenders.items()})


def gpu_milliseconds(step: Callable[[], Any]) -> float:
    """How long one call keeps the GPU busy. Kernels overlap, so it is the union of their spans."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    total = reached = 0
    events = (event for event in profile.profiler.kineto_results.events() if event.device_type().name == "CUDA")
    for start, end in sorted((event.start_ns(), event.end_ns()) for event in events):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total / 1e6


def gpu_milliseconds_a_token(generate: Callable[..., Any]) -> float:
    """How much longer the GPU is busy for one more token."""
    few, more = 8, 40
    shorter, longer = (gpu_milliseconds(partial(generate, max_new_tokens=tokens)) for tokens in (few, more))
    return (longer - shorter) / (more - few)
