"""The NVRTC libraries of NVIDIA's wheels, which compile without a GPU."""

import importlib.metadata
from functools import cache

import pytest

from fusedops import _native

WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


def library_path(major):
    try:
        files = importlib.metadata.files(WHEELS[major])
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {WHEELS[major]}, which make test installs")
    return next(str(file.locate()) for file in files if file.name == f"libnvrtc.so.{major}")


@cache
def compiler(major):
    return _native.Compiler(library_path(major))
