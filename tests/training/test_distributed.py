import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("cases", ["ddp", "fsdp", "tensor_parallel", "explicit_ops whole_dtensors"])
def test_two_processes_train_as_one_does(cases):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*torchrun, *meeting, "-m", "tests.training.ranks", *cases.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
