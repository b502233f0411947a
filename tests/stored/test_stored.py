"""What users saved with a release still loads, and gives eager's numbers."""

import platform
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from tests.stored.programs import Layer, inputs

RELEASE = Path(__file__).with_name("57f802c")
DOCS = Path(__file__).parents[2] / "docs"


def assert_runs_like_eager(run, attention):
    arguments = inputs()
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = run(*arguments)
    torch.testing.assert_close(result, Layer()(*arguments), rtol=1e-5, atol=1e-5)
    assert f"fusedops::{attention}" in {event.name for event in profile.events()}


@pytest.mark.parametrize(("name", "attention"), [("explicit", "attention"), ("rewritten", "_attention")])
def test_an_exported_program(name, attention):
    assert_runs_like_eager(torch.export.load(RELEASE / f"{name}.pt2").module(), attention)


def test_a_packed_program_after_the_manuals_migration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RELEASE / "packed.pt2", "old.pt2")
    manual = (DOCS / "deploy.md").read_text(encoding="utf-8")
    [migration] = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "old.pt2" in code]
    exec(migration)
    assert_runs_like_eager(torch.export.load("new.pt2").module(), "_packed_attention")


@pytest.mark.slow
def test_a_stored_program_compiles_again():
    assert_runs_like_eager(torch.compile(torch.export.load(RELEASE / "rewritten.pt2").module()), "_attention")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the packages hold x86-64 code")
@pytest.mark.parametrize(("name", "attention"), [("rewritten", "_attention"), ("packed", "_packed_attention")])
def test_an_aotinductor_package(name, attention, tmp_path):
    """The packages are kept without their sources. torch 2.10 reads none, but looks for the name of one."""
    path = shutil.copy(RELEASE / f"{name}_aoti.pt2", tmp_path)
    with zipfile.ZipFile(path, "a") as archive:
        [library] = [each for each in archive.namelist() if each.endswith(".so")]
        archive.writestr(f"{library.removesuffix('.so')}.cpp", "")
    assert_runs_like_eager(torch._inductor.aoti_load_package(str(path)), attention)
