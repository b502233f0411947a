"""The benchmarks' accuracy check can fail. Their speed is not tested."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedops
from benchmarks import chart, kernels
from benchmarks.result import describe


@pytest.mark.parametrize(("factor", "accurate"), [(1.0, True), (1.0001, False), (float("nan"), False)])
def test_a_wrong_kernel_fails_its_case(monkeypatch, factor, accurate):
    rotary = fusedops.rotary
    monkeypatch.setattr(fusedops, "rotary", lambda q, k, *tables: rotary(q, k * factor, *tables))
    [result] = kernels.run("rotary", torch.device("cpu"))
    assert result.accurate == accurate and ("FAILED" not in describe([result])) == accurate


def test_each_bar_is_over_the_fastest_comparable_setting():
    times = {"eager": 9, "inductor": 6, "reduce-overhead": 3, "fusedops": 4, "fusedops-reduce-overhead": 1}
    bars = list(chart.speedups({"case": "bert", "times": times}))
    assert bars == [("bert, no CUDA graphs", 1.5, "inductor"), ("bert, reduce-overhead", 3, "reduce-overhead")]


def test_the_readmes_chart_is_that_of_the_stored_figures():
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "benchmarks.chart", "docs/figures.json"]
    assert subprocess.check_output(command, cwd=root, text=True) == (root / "docs/speedups.svg").read_text()
