import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.slow_unless("ddp_around")
@pytest.mark.parametrize(
    "case", ["ddp", "ddp_around_optimize", "fsdp", "tensor_parallel", "explicit_ops", "whole_dtensors"]
)
def test_two_processes_train_as_one_does(case):
    if case == "whole_dtensors" and torch.__version__ < "2.13":
        pytest.skip("this torch cannot trace attention on a CPU's DTensors, with any backend")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*torchrun, *meeting, "-m", "tests.training.ranks", case]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
