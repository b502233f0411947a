"""An activation's backward, taken into the product before it. Only Hopper gains, but the op is right anywhere."""

import pytest
import torch
import torch.nn.functional as F

from fusedops.patterns.inductor import backward
from tests.accuracy import assert_accurate, gradients, widen
from tests.tensors import random


def frozen(x, gate, up, down, *_):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down.detach())


def trained(x, gate, up, down, *_):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def adapted(x, gate, _up, down, a, b):
    h = F.gelu(F.linear(x, gate))
    return F.linear(h, down) + F.linear(F.linear(h, a), b)


def read_twice(x, gate, _up, down, *_):
    h = F.gelu(F.linear(x, gate))
    return F.linear(h, down.detach()), h


@pytest.mark.parametrize(("block", "joins"), [(frozen, True), (trained, True), (adapted, True), (read_twice, False)])
def test_an_activations_backward_joins_the_product(device, monkeypatch, block, joins):
    monkeypatch.setattr(backward, "runs_on_hopper", lambda _: True)
    shapes = (3, 400, 64), (1032, 64), (1032, 64), (1024, 1032), (8, 1032), (1024, 8)
    inputs = [random(*shape, device=device, dtype=torch.float16, scale=0.1) for shape in shapes]
    if device == "cpu":
        inputs = [inputs[0][:, :5].float(), *(x.float() for x in inputs[1:])]
    compiled = torch.compile(block, backend="fusedops", fullgraph=True)
    with torch._inductor.config.patch(force_disable_caches=True):
        actual, (_, code) = torch._inductor.utils.run_and_get_code(gradients, compiled, *inputs)
    assert_accurate(actual, gradients(block, *inputs), gradients(block, *widen(inputs)))
    [call] = {line for line in code.splitlines() if "= torch.ops.fusedops._linear_activation_backward" in line}
    assert call.endswith("False, False)") != joins
