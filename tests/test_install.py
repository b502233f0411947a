"""The build finds the user's torch under each installer, and unbuilt sources say what to do."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# What setup.py would ask for. The stub keeps it from building, and stands in for an isolated setuptools.
STUB = """
import json, sys
class Extension:
    def __init__(self, *args, **kwargs): pass
build_ext = object
sys.modules["setuptools.command"] = sys.modules["setuptools.command.build_ext"] = sys.modules[__name__]
def setup(setup_requires, **_): print(json.dumps(setup_requires))
"""
# An installer's process: it runs its first two arguments with an environment of its own.
INSTALLER = """
import os, subprocess, sys
subprocess.run(sys.argv[1:3], env=os.environ | {"VIRTUAL_ENV": "build"}, cwd="/")
"""


def site_packages(prefix):
    return Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(prefix)}))


def plant_torch(folder):
    header = folder / "torch/include/torch/csrc/stable/c/shim.h"
    header.parent.mkdir(parents=True)
    header.touch()
    (folder / "torch/__init__.py").touch()


@pytest.fixture
def asked_for(tmp_path):
    (tmp_path / "stub").mkdir()
    (tmp_path / "stub/setuptools.py").write_text(STUB)
    for name in ("build", "target"):
        venv.create(tmp_path / name, symlinks=True)
    plant_torch(site_packages(tmp_path / "target"))

    def run(*arguments, **variables):
        environment = {"PYTHONPATH": str(tmp_path / "stub"), "PYTHONNOUSERSITE": "1", "PATH": ""} | variables
        command = [sys.executable, "-c", INSTALLER, tmp_path / "build/bin/python", ROOT / "setup.py", *arguments]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    return run


def test_torch_is_fetched_only_where_there_is_none(asked_for):
    assert asked_for() == ["torch>=2.10"]


def test_uv_names_its_target_in_several_ways(asked_for, tmp_path):
    assert asked_for("--python", "target/bin/python") == asked_for(f"--python={tmp_path}/target") == []
    assert asked_for(VIRTUAL_ENV=str(tmp_path / "target")) == asked_for(PATH=str(tmp_path / "target/bin")) == []
    (tmp_path / "target").rename(tmp_path / ".venv")
    assert asked_for() == []


def test_torch_in_a_site_that_pip_hides(asked_for, tmp_path):
    """With --system-site-packages, as with --user, pip's isolation takes the site off the path."""
    venv.create(tmp_path / "build", symlinks=True, system_site_packages=True)
    plant_torch(site_packages(tmp_path / "user"))
    assert asked_for(PYTHONUSERBASE=str(tmp_path / "user")) == []


def test_unbuilt_sources_say_what_to_do(tmp_path):
    shutil.copytree(ROOT / "fusedops", tmp_path / "fusedops", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    environment = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    command = [sys.executable, "-S", "-m", "fusedops"]  # -S leaves out an editable install's finder
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode and f"its sources in {tmp_path}" in result.stderr and "another folder" in result.stderr
