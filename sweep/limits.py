"""Runs one architecture in a process of its own, within a time and a memory."""

import multiprocessing
import resource
import signal
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch

from sweep.trial import Outcome

SECONDS, MEMORY_BYTES = 150, 10 << 30  # for each architecture; the seconds are the processor's

Task = tuple[Callable[[str], Outcome], str]


class OutOfTime(BaseException):
    """Not an Exception, so that nothing on the way catches it."""


def _limited(task: Task) -> Outcome:
    def stop(*_: object) -> None:
        raise OutOfTime

    run, architecture = task
    torch.set_num_threads(1)  # makes torch's pool anew after the fork, before autograd's threads race for it
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        return run(architecture)
    except OutOfTime:
        return Outcome(architecture, "not built", f"it took over {SECONDS} s")


def in_a_process(task: Task) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
        try:
            return worker.submit(_limited, task).result()
        except BrokenProcessPool:
            return Outcome(task[1], "failed", "its process died")
