"""Whole models: eager, stock Inductor's settings and fusedops."""

import multiprocessing
import os
import signal
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory

import torch

from benchmarks import contender, gradients
from benchmarks.result import Result
from benchmarks.workloads import ALL
from fusedops.cli.measure import ROUNDS, median_of_turns

FP32_ERROR = 1e-5  # eager is its own reference in fp32, so it cannot set the bound there
DECODING_ROUNDS = 3  # each is already a median over many tokens


def run(
    names: Sequence[str], settings: Sequence[str] | None, device: torch.device, at_once: int, patience: float | None
) -> Iterator[Result]:
    """`at_once` workloads compile together. Nothing is timed until they all have, and then one setting at a time.

    A contender that is not ready after `patience` seconds is stopped, and reported as failed.
    """
    for start in range(0, len(names), at_once):
        chosen = {name: settings or ALL[name].settings for name in names[start : start + at_once]}
        yield from _run_together(
            {name: [*dict.fromkeys(["eager", *each])] for name, each in chosen.items()}, device, patience
        )


def _run_together(settings: dict[str, list[str]], device: torch.device, patience: float | None) -> Iterator[Result]:
    with ExitStack() as stack:
        folder, spawn = stack.enter_context(TemporaryDirectory()), multiprocessing.get_context("spawn")
        workers = {(n, s): stack.enter_context(ProcessPoolExecutor(1, spawn)) for n in settings for s in settings[n]}
        threads = torch.get_num_threads() if device.type == "cpu" else 1
        processes = {key: worker.submit(os.getpid) for key, worker in workers.items()}
        pending = {
            (name, setting): worker.submit(contender.prepare, name, setting, ALL[name], device, threads, folder)
            for (name, setting), worker in workers.items()
        }
        ready = wait(pending.values(), patience).done
        failures = {
            key: repr(future.exception()) for key, future in pending.items() if future in ready and future.exception()
        }
        for key in (key for key, future in pending.items() if future not in ready):
            os.kill(processes[key].result(), signal.SIGKILL)
            failures[key] = f"not ready after {patience:g} s"

        def time_round(key: tuple[str, str]) -> float:
            return workers[key].submit(contender.time_round).result()

        for name in settings:
            facts = {s: pending[name, s].result() for s in settings[name] if (name, s) not in failures}
            errors = {setting: fact["error"] for setting, fact in facts.items()}
            rounds = DECODING_ROUNDS if ALL[name].job == "decode" else ROUNDS
            floor = gradients.BF16_STEP if ALL[name].job == "train" else FP32_ERROR
            timers = {setting: partial(time_round, (name, setting)) for setting in facts}
            failed = {setting: text for (case, setting), text in failures.items() if case == name}
            by_kind = {setting: fact["gradient_errors"] for setting, fact in facts.items() if "gradient_errors" in fact}
            for setting, each in by_kind.items():
                if fault := gradients.fault(each, by_kind.get("eager", {})):
                    failed[setting] = fault
            yield Result(
                suite="models",
                case=name,
                unit="ms",
                times=median_of_turns(timers, rounds) if timers else {},
                errors=errors,
                allowed_error=2 * errors.get("eager", 0.0) + floor,
                notes={
                    "first_call_seconds": {setting: fact.get("first_call_seconds") for setting, fact in facts.items()},
                    "peak_gb": {setting: fact.get("peak_gb") for setting, fact in facts.items()},
                    "gradient_error": {s: statistics.median(each.values()) for s, each in by_kind.items() if each},
                    "gpu_ms": {s: workers[name, s].submit(contender.time_on_the_gpu).result() for s in facts},
                    "first_token_ms": {s: workers[name, s].submit(contender.time_first_token).result() for s in facts},
                    "failed": failed,
                },
            )
