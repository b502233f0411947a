"""Seconds to the first result: with every cache empty, and in a second process that finds them filled."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import torch

from benchmarks import contender
from benchmarks.workloads import ALL
from fusedops.report import table

WORKLOADS = {"cuda": ("stream-bert", "decode-llama1b-b1"), "cpu": ("stream-minilm", "decode-smollm135m-b1")}
SETTINGS = ("eager", "inductor", "fusedops-optimize")


def _seconds(name: str, setting: str, device: torch.device, folder: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        arguments = name, setting, ALL[name], device, torch.get_num_threads(), folder
        return process.submit(contender.seconds_to_first_result, *arguments).result()


def describe(names: Sequence[str] | None, settings: Sequence[str] | None, device: torch.device) -> str:
    rows: list[tuple[str, ...]] = [("start (s)", "setting", "cold", "second process")]
    for name in names or WORKLOADS[device.type]:
        for setting in settings or SETTINGS:
            with TemporaryDirectory() as folder:
                rows.append((name, setting, *(f"{_seconds(name, setting, device, folder):.1f}" for _ in range(2))))
    return table(rows)
