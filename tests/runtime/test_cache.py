import subprocess
import sys

import pytest

from fusedops import _native
from tests.runtime.nvrtc import compiler, library_path

SOURCE = 'extern "C" __global__ void kernel(int* out) { *out = 1; }'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def fetch(source=SOURCE, target="sm_80", major=13):
    """The image, and whether it had to be compiled."""
    before = _native.cache_state().compiles
    image = compiler(major).cached_image(source, target)
    assert image.startswith(b"\x7fELF")
    return image, _native.cache_state().compiles > before


def test_a_second_use_is_a_hit(folder):
    image, compiled = fetch()
    assert compiled and fetch() == (image, False)
    assert _native.cache_state().directory == str(folder) and len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("change", [{"source": SOURCE.replace("1", "2")}, {"target": "sm_86"}, {"major": 12}])
def test_the_key_covers_source_target_and_compiler(folder, change):
    image, _ = fetch()
    other, compiled = fetch(**change)
    assert compiled and other != image


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-100],
        lambda entry: entry[:-100] + bytes([entry[-100] ^ 1]) + entry[-99:],
        lambda entry: entry.replace(_native.source_digest.encode(), b"0" * 64),
    ],
    ids=["empty", "cut short", "one bit", "from other kernels"],
)
def test_a_damaged_entry_costs_one_compile(folder, damage):
    image, _ = fetch()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [fetch(), fetch()] == [(image, True), (image, False)]


def test_a_cache_that_cannot_be_written_costs_a_compile(folder):
    folder.write_text("a file where the folder should be")  # permissions would not stop root
    assert fetch()[1] and fetch()[1]


def test_an_entry_that_cannot_be_replaced_leaves_no_draft(folder):
    fetch()
    [entry] = folder.iterdir()
    entry.unlink()
    entry.mkdir()
    assert fetch()[1] and list(folder.iterdir()) == [entry]


def test_eight_processes_share_one_cache(folder):
    program = f"""
import os
from fusedops import _native
for _ in range(3):
    os.fork()
compiler = _native.Compiler({library_path(13)!r})
images = [compiler.cached_image({SOURCE!r}.replace("1", str(i)), "sm_80") for i in range(6)]
os.write(1, f"{{hash(tuple(images))}}\\n".encode())
"""
    lines = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout.split()
    assert len(lines) == 8 and len(set(lines)) == 1
    assert len(list(folder.iterdir())) == 6 and not fetch()[1]
