import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAM = """
import torch
with torch.no_grad():
    y = torch.compile(torch.nn.LayerNorm(2), backend="fusedops")(torch.tensor([1.0, 3.0]))
import fusedops.patterns
print(y.round().tolist(), fusedops.patterns.__file__)
"""


def test_a_wheel_built_from_the_sdist_runs_outside_the_checkout(tmp_path):
    environment = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"}

    def python(*arguments, cwd=tmp_path, **more):
        result = subprocess.run(
            [sys.executable, *arguments], cwd=cwd, env=environment | more, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    python("-c", f"from setuptools import build_meta; build_meta.build_sdist({str(tmp_path)!r})", cwd=ROOT)
    python(
        "-m",
        "pip",
        "wheel",
        "--no-build-isolation",
        "--no-deps",
        "--no-index",
        "--no-cache-dir",
        *tmp_path.glob("*.tar.gz"),
    )
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"fusedops"}
        archive.extractall(tmp_path / "site")
    printed = python("-c", PROGRAM, PYTHONPATH=str(tmp_path / "site"))
    assert printed == f"[-1.0, 1.0] {tmp_path}/site/fusedops/patterns/__init__.py\n"
