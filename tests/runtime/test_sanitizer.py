import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit's compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=fusedops"]
    # Without torch's pool each tensor is its own allocation, so a read just past one is caught.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    program = [sys.executable, "-m", "tests.runtime.sanitized"]
    result = subprocess.run(
        command + program, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    findings = "\n".join(line for line in result.stdout.splitlines() if " and Read access" not in line)[:4000]
    assert result.returncode == 0 and "finished" in result.stdout, findings + result.stderr[-2000:]
    assert "0 errors" in result.stdout and "Warning" not in result.stdout, findings
