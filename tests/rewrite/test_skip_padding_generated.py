"""Packed against eager on generated programs, values and gradients. PADDING_SEEDS=2000 makes a long run."""

import os

import pytest
import torch

from tests.rewrite.harness import Rewritten
from tests.rewrite.padding_programs import Program
from tests.tensors import need_attention

SEEDS, GROUP = int(os.environ.get("PADDING_SEEDS", 200)), 20
# A row with no key has scores near -10,000, where fp32's steps are 0.001. A row that was skipped is off by about 1.
CLOSE = {"atol": 3e-3, "rtol": 3e-3, "equal_nan": True}


def compare(program, compiled, inputs):
    def message(text):
        return f"{program.text}\n{text}"

    (our_states, ours), (states, results) = compiled(inputs), program.function(inputs)
    if states is not None:
        shown = (inputs.real | our_states.any(-1))[..., None]
        torch.testing.assert_close(our_states, states * shown, **CLOSE, msg=message)
        ours, results = [*ours, our_states * inputs.real[..., None]], [*results, states * inputs.real[..., None]]
    torch.testing.assert_close(ours, results, **CLOSE, msg=message)
    if program.trains:
        leaves = [x for x in vars(inputs).values() if x.requires_grad]
        outer = [torch.randn_like(result) * (result > -1e30) for result in results]
        gradients = (torch.autograd.grad(each, leaves, outer, materialize_grads=True) for each in (ours, results))
        torch.testing.assert_close(*gradients, **CLOSE, msg=message)


def check(seed, device, backend, **settings):
    need_attention(device, torch.float32)
    torch.compiler.reset()
    torch.manual_seed(seed)
    program = Program.of(seed)
    compiled = torch.compile(program.function, backend=backend, fullgraph=True, dynamic=program.dynamic, **settings)
    with torch.set_grad_enabled(program.trains):
        for sizes in [(6, 11), (5, 7)] if program.dynamic else [(8, 8), (8, 8)]:
            compare(program, compiled, program.inputs(device, *sizes))


@pytest.mark.slow_unless(r"-(0|20)$")
@pytest.mark.parametrize("start", range(0, SEEDS, GROUP))
def test_generated_programs(device, start, reports):
    for seed in range(start, start + GROUP):
        check(seed, device, Rewritten(skip_padding=True))
    assert all(report.packed or report.skipped for report in reports) and any(report.packed for report in reports)


@pytest.mark.slow_unless("-4$")  # it packs a single head, in training
@pytest.mark.filterwarnings("ignore:fusedops")
@pytest.mark.parametrize("seed", range(SEEDS // GROUP * 2))
def test_generated_programs_under_inductor(device, seed):
    check(seed, device, "fusedops", options={"skip_padding": True})
