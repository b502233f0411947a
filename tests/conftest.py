import gc
import re
import zlib
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusedops import patterns
from fusedops.patterns.experts import match as experts
from fusedops.patterns.padding import pack

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def default_precision():
    """A `Trainer` that compiles on a GPU turns TF32 on for the process, which would loosen every later fp32 check."""
    with torch.backends.flags():
        yield
    torch.backends.cuda.matmul.allow_tf32 = False  # torch keeps an older and a newer setting, which must agree
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.fixture(autouse=True)
def packs_any_batch(monkeypatch):
    """On a GPU the tests' batches are all too small to gain by packing, which would then go untested."""
    monkeypatch.setattr(pack, "least_tokens", lambda *_: 0)


@pytest.fixture(autouse=True)
def fuses_experts_on_any_card(monkeypatch):
    """Some cards leave the experts of many tokens to torch, for speed alone. Their rewrite is tested there too."""
    monkeypatch.setattr(experts, "_is_slower", lambda *_: False)


@pytest.fixture
def reports(monkeypatch):
    """The report of each graph that is compiled from now on, through any door."""
    seen, rewrite = [], patterns.rewrite
    monkeypatch.setattr(patterns, "rewrite", lambda *args, **kwargs: seen.append(rewrite(*args, **kwargs)) or seen[-1])
    torch.compiler.reset()
    return seen


def pytest_collection_finish():
    """Tracing makes so many objects that the collector would keep walking all that the imports made."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_addoption(parser):
    parser.addoption(
        "--slow-cases", type=int, metavar="N", help="run at most N slow cases of each test, chosen by hash"
    )


def pytest_collection_modifyitems(config, items):
    slow_cases = defaultdict(list)
    for item in items:
        case = item.callspec.id if hasattr(item, "callspec") else ""
        if not item.get_closest_marker("gpu"):
            if any(not re.search(mark.args[0], case) for mark in item.iter_markers("slow_unless")):
                item.add_marker(pytest.mark.slow)
            if item.get_closest_marker("slow"):
                slow_cases[item.function].append(item)
    if (most := config.getoption("slow_cases")) is not None:
        shuffled = (sorted(cases, key=lambda item: zlib.crc32(item.name.encode())) for cases in slow_cases.values())
        left_out = {item for cases in shuffled for item in cases[most:]}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
