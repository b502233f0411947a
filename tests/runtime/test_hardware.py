"""Other processors and cards than the one at hand."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fusedops import _native
from tests.runtime.nvrtc import library_path

INSTRUCTION_SETS = ["portable", "avx2", "avx512", "avx512bf16", "amx"]
SELECTIONS = {
    "values": "12-1100 or 131-1100 or 16_bit or value_by_value or infinity or softcap or constant_row",
    "properties": "test_properties or (fp32 and (recovered_mask or test_activations or test_reductions))",
}
ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow_unless("values-avx2")
@pytest.mark.parametrize("name", INSTRUCTION_SETS[: INSTRUCTION_SETS.index(_native.cpu_instruction_set())])
@pytest.mark.parametrize("selection", SELECTIONS.values(), ids=SELECTIONS)
def test_narrower_instruction_sets(name, selection):
    chosen = python("-c", "import fusedops; print(fusedops._native.cpu_instruction_set())", FUSEDOPS_CPU=name)
    assert chosen.stdout == f"{name}\n"
    result = python("-m", "pytest", "tests/ops", "-q", "-m", "not gpu", "-k", selection, FUSEDOPS_CPU=name)
    assert result.returncode == 0, result.stdout[-3000:]


CALLS = {
    "direct": "fusedops.rms_norm(torch.ones(4), None)",
    "compiled": "torch.compile(Sequential(LayerNorm(256), Linear(256, 256)), backend='fusedops')(torch.ones(70, 256))",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_unknown_instruction_set_is_refused(call):
    result = python("-c", f"import torch, fusedops; from torch.nn import *; {call}", FUSEDOPS_CPU="mmx")
    assert result.returncode and "FUSEDOPS_CPU is 'mmx', but this processor runs portable" in result.stderr


def test_cards_before_turing_are_refused():
    with pytest.raises(RuntimeError, match=r"compute capability 7\.5 \(Turing\) or later, and this card has 7\.0"):
        _native.Card.typical(70)


def test_turing_runs_attention_in_fp16_only():
    turing, ampere = _native.Card.typical(75), _native.Card.typical(80)
    assert turing.attention_obstacle("float16") is None
    for dtype in ("bfloat16", "float32"):
        assert turing.attention_obstacle(dtype).startswith(dtype) and ampere.attention_obstacle(dtype) is None


def stand_in(library, source="", needs=()):
    command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{library.name},--no-as-needed", *needs, "-xc++", "-"]
    subprocess.run([*command, "-Wl,-rpath,$ORIGIN", "-o", library], input=source, text=True, check=True)
    return library


@pytest.mark.parametrize("major", [int(torch.version.cuda[:2])] if torch.version.cuda else [12, 13])
def test_nvrtc_follows_torch_whatever_other_runtime_is_loaded(tmp_path, major):
    def runtime(major):
        source = f'extern "C" int cudaRuntimeGetVersion(int* version) {{ *version = {major}000; return 0; }}'
        return stand_in(tmp_path / f"libcudart.so.{major}", source)

    loaded = [runtime(25 - major)]
    if not torch.version.cuda:
        (tmp_path / f"libnvrtc.so.{major}").symlink_to(library_path(major))
        loaded.append(stand_in(tmp_path / "libtorch_cuda.so", needs=[runtime(major)]))
    loads = "".join(f"ctypes.CDLL('{library}', ctypes.RTLD_GLOBAL); " for library in loaded)
    result = python("-c", f"import ctypes, fusedops; {loads}print(fusedops._native.Compiler.of_torch().version)")
    assert result.stdout.startswith(f"{major}."), result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kib"), [("sm75", 64), ("sm80", 163), ("sm86", 99)])
def test_a_card_is_held_to_an_older_ones_limits(name, kib):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a card that is past all of them")
    program = "import fusedops; card = fusedops._native.Card.of_device(0); print(card.arch, card.shared_bytes)"
    held = min(kib * 1024, torch.cuda.get_device_properties().shared_memory_per_block_optin)
    assert python("-c", program, FUSEDOPS_ARCH=name).stdout == f"{name[2:]} {held}\n"


def test_a_rocm_build_is_refused(tmp_path):
    library = stand_in(tmp_path / "libtorch_hip.so")
    result = python("-c", f"import ctypes, fusedops; ctypes.CDLL('{library}'); fusedops._native.Card.of_device(0)")
    assert "this torch is a ROCm build" in result.stderr


@pytest.mark.gpu
def test_a_gpu_that_we_cannot_use_gets_an_error_from_a_call_and_a_warning_from_the_backend():
    program = """
import torch, fusedops
x = torch.randn(4, 8, device="cuda")
print(torch.compile(torch.rms_norm, backend="fusedops")(x, [8]).allclose(torch.rms_norm(x, [8]), atol=1e-5))
fusedops.rms_norm(x, None)
"""
    result = python("-c", program, FUSEDOPS_ARCH="sm60")
    assert result.stdout == "True\n" and result.stderr.count("UserWarning: fusedops fused nothing") == 1
    assert "RuntimeError: fusedops: FUSEDOPS_ARCH is 'sm60'" in result.stderr


@torch.no_grad()
def test_the_rewrite_leaves_what_the_card_cannot_run(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("fusedops.patterns.attention.emit.card_of", lambda _: _native.Card.typical(75))
    attention, q = torch.nn.functional.scaled_dot_product_attention, torch.randn(1, 2, 9, 16)
    with warnings.catch_warnings(record=True) as caught:
        torch.testing.assert_close(
            torch.compile(lambda q: attention(q, q, q), backend="fusedops")(q), attention(q, q, q)
        )
    assert ["float32 attention needs an Ampere" in str(w.message) for w in caught if "fusedops" in str(w.message)] == [
        True
    ]
