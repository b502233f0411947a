"""Builds the ops' library and the small Python module beside it, with ninja.

Device code is not compiled here. It is embedded as text, and NVRTC compiles it for the card at hand on first use.
"""

import functools
import hashlib
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "csrc"
LIBRARY = "libfusedops.so"
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fno-semantic-interposition", "-Wall", "-Wno-psabi", f"-I{CSRC}"]
SYSTEM_LIBRARIES = ["-ldl", "-pthread"]
TORCH_2_10 = "0x020a000000000000"
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def interpreters() -> Iterator[Path]:
    """Those that fusedops may be installed for. uv builds with one of its own, so its process has to say which."""
    yield Path(sys.executable)
    installer = Path(f"/proc/{os.getppid()}")
    words, settings = (os.fsdecode((installer / name).read_bytes()).split("\0") for name in ("cmdline", "environ"))
    named = [value for flag, value in itertools.pairwise(words) if flag in ("--python", "-p")]
    keys = ("--python", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT", "VIRTUAL_ENV", "CONDA_PREFIX")
    named += [word.removeprefix(f"{key}=") for key in keys for word in words + settings if word.startswith(f"{key}=")]
    folder = (installer / "cwd").resolve()
    for place in [*(folder / name for name in named), *(parent / ".venv" for parent in (folder, *folder.parents))]:
        yield place if place.is_file() else place / "bin/python"
    yield from (Path(each, "python3") for each in os.get_exec_path())


@functools.cache
def find_torch() -> Path | None:
    """The folder of an installed torch, even one that build isolation hides.

    Any release from 2.10 on gives the same stable interface, so there is no need to download another.
    """
    program = "import importlib.util; print(importlib.util.find_spec('torch').origin)"
    for python in filter(Path.is_file, interpreters()):
        for flags in ([], ["-E"]):  # pip isolates through the environment's variables
            origin = subprocess.run([python, *flags, "-c", program], capture_output=True, text=True).stdout.strip()
            if origin and (Path(origin).parent / "include/torch/csrc/stable/c/shim.h").exists():
                return Path(origin).parent
    return None


def embedded_sources() -> str:
    """The definitions that csrc/cuda/runtime/sources.h declares."""
    kernels = CSRC / "cuda/kernels"
    files = {path.relative_to(kernels): path for path in sorted(kernels.rglob("*.*h"))}
    files |= {path.relative_to(CSRC): path for path in sorted(CSRC.glob("common/*.h"))}
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(CSRC.rglob("*.*"))))
    names = ",\n".join(f'"{name}"' for name in files)
    texts = ",\n".join(f'R"source({path.read_text(encoding="utf-8")})source"' for path in files.values())
    return (
        '#include "cuda/runtime/sources.h"\nnamespace fusedops::cuda {\n'
        f'const char kSourceDigest[] = "{digest.hexdigest()}";\nconst int kSourceCount = {len(files)};\n'
        f"const char* const kSourceNames[] = {{{names}}};\nconst char* const kSourceTexts[] = {{{texts}}};\n}}\n"
    )


def ninja_step(rule: str, output: str, inputs: list[str], flags: list[str]) -> str:
    paths = " ".join(path.replace("$", "$$").replace(" ", "$ ").replace(":", "$:") for path in inputs)
    return f"build {output}: {rule} {paths}\n  flags = {shlex.join(flags).replace('$', '$$')}\n"


def ninja_file(torch: Path, module: str) -> str:
    import pybind11

    torch_flags = ["-fvisibility=hidden", "-isystem", str(torch / "include"), f"-DTORCH_TARGET_VERSION={TORCH_2_10}"]
    units = {
        f"cpu_{name}.o": (CSRC / "cpu/kernels.cpp", ["-O3", "-ffp-contract=fast", f"-DFUSEDOPS_ISA={name}", *flags])
        for name, flags in INSTRUCTION_SETS.items()
    }
    units |= {f"ops_{path.stem}.o": (path, torch_flags) for path in sorted(CSRC.glob("ops/*.cpp"))}
    plain = [*sorted(CSRC.glob("cuda/*/*.cpp")), CSRC / "cpu/dispatch.cpp", Path("embedded.cpp")]
    units |= {f"{path.parent.name}_{path.stem}.o": (path, []) for path in plain}
    python_flags = ["-O1", "-fvisibility=hidden", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    compiler = os.environ.get("CXX", "c++")
    return "".join(
        [
            f"rule compile\n  command = {compiler} $flags -MMD -MF $out.d -c $in -o $out\n  depfile = $out.d\n",
            f"rule link\n  command = {compiler} -shared $in $flags -o $out\n",
            ninja_step("compile", "native.o", [str(CSRC / "native.cpp")], FLAGS + python_flags),
            *(ninja_step("compile", name, [str(path)], FLAGS + flags) for name, (path, flags) in units.items()),
            ninja_step(
                "link",
                LIBRARY,
                list(units),
                [
                    f"-Wl,-soname,{LIBRARY}",
                    "-Wl,-Bsymbolic-functions",
                    "-Wl,-rpath,$ORIGIN/../torch/lib",
                    f"-L{torch}/lib",
                    "-ltorch_cpu",
                    *SYSTEM_LIBRARIES,
                ],
            ),
            ninja_step("link", module, ["native.o", LIBRARY], ["-Wl,-rpath,$ORIGIN"]),
        ]
    )


class NinjaBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        if sys.platform != "linux":
            raise SystemExit("fusedops builds on Linux only")
        torch = find_torch()
        if torch is None:
            raise SystemExit("fusedops needs torch 2.10 or later to build")
        module = Path(self.get_ext_fullpath("fusedops._native")).resolve()
        work = ROOT / "build" / f"ninja-{sysconfig.get_config_var('SOABI')}"
        work.mkdir(parents=True, exist_ok=True)
        embedded, text = work / "embedded.cpp", embedded_sources()
        if not embedded.exists() or embedded.read_text(encoding="utf-8") != text:
            embedded.write_text(text, encoding="utf-8")
        (work / "build.ninja").write_text(ninja_file(torch, module.name), encoding="utf-8")
        subprocess.run(["ninja", "-C", str(work)], check=True)

        module.parent.mkdir(parents=True, exist_ok=True)
        for name in (LIBRARY, module.name):
            (module.parent / name).unlink(missing_ok=True)  # a running process may have the old file mapped
            shutil.copy(work / name, module.parent / name)


setup(
    ext_modules=[Extension("fusedops._native", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
    setup_requires=[] if find_torch() else ["torch>=2.10"],
)
