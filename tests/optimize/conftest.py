import logging

import pytest
import torch

from fusedops.decoding import loop
from sweep.decoding import without_inductor


@pytest.fixture(autouse=True)
def quick(request):
    """Inductor runs only in the tests that ask for it, and on a GPU."""
    torch.compiler.reset()
    if request.node.get_closest_marker("inductor") or request.node.get_closest_marker("gpu"):
        yield
    else:
        with without_inductor():
            yield


@pytest.fixture
def refusals(monkeypatch):
    """Why transformers' loop ran, each time that it did."""
    seen = []
    monkeypatch.setattr(logging.getLogger("fusedops"), "info", lambda *args: seen.append(args[-1]))
    return seen


@pytest.fixture
def ours(refusals):
    """For a test in which every call must take our loop."""
    yield
    assert not refusals


@pytest.fixture(params=[False, True], ids=["in-step", "ahead"])
def ahead(request, monkeypatch):
    """The host reads each token a step late, as it does under a CUDA graph."""
    if request.param:
        monkeypatch.setattr(loop, "_runs_ahead", lambda repeat: repeat is not None)
