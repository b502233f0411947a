"""The benchmarks' accuracy check can fail. Their speed is not tested."""

import pytest
import torch

import fusedops
from benchmarks import kernels
from benchmarks.result import describe


@pytest.mark.parametrize(("factor", "accurate"), [(1.0, True), (1.0001, False), (float("nan"), False)])
def test_a_wrong_kernel_fails_its_case(monkeypatch, factor, accurate):
    rotary = fusedops.rotary
    monkeypatch.setattr(fusedops, "rotary", lambda q, k, *tables: rotary(q, k * factor, *tables))
    [result] = kernels.run("rotary", torch.device("cpu"))
    assert result.accurate == accurate and ("FAILED" not in describe([result])) == accurate
