"""A step whose loss is fused counts its targets first, and saves no norm's result."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.accuracy import assert_accurate, gradients, widen
from tests.tensors import random


def step(x, residual, gain, weight, head, labels):
    total = x + residual
    h = F.linear(F.rms_norm(total, [64], gain, 1e-6), weight).relu() + total
    return F.cross_entropy(F.linear(h, head).flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())


def operands(device):
    shapes = (3, 9, 64), (3, 9, 64), (64,), (64, 64), (200, 64)
    floats = [random(*shape, device=device, dtype=torch.float32, scale=0.3) for shape in shapes]
    return *floats, torch.randint(200, (3, 9), device=device)


def calls_in(code):
    return re.findall(r"= torch\.ops\.fusedops\.(\w+)", code)


@pytest.mark.parametrize("dynamic", ["", "L['x'],L['residual'],L['labels']"], ids=["static", "dynamic"])
def test_the_count_comes_first_and_the_norm_is_repeated(device, dynamic):
    inputs, compiled = operands(device), torch.compile(step, backend="fusedops", fullgraph=True)
    with torch.compiler.config.patch(force_disable_caches=True, dynamic_sources=dynamic):
        actual, (forward, backward) = torch._inductor.utils.run_and_get_code(gradients, compiled, *inputs)
    assert_accurate(actual, gradients(step, *inputs), gradients(step, *widen(inputs)))
    assert calls_in(forward)[0] == "_linear_count_targets" and "_norm" not in calls_in(forward)
    assert calls_in(backward).count("_norm") == 1

    inputs[-1][1, 4] = 200
    with pytest.raises(ValueError, match="target holds 200, but there are 200 classes"):
        gradients(compiled, *inputs)
