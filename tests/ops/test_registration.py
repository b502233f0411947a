from pathlib import Path

import pytest
import torch

import fusedops
from fusedops.ops.call import DECLARED
from tests.ops.samples import DIFFERENTIABLE, NAMES, PUBLIC, op, sample_of, samples


def test_every_op_has_a_sample_and_its_familys_word():
    registered = {
        name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("fusedops::")
    }
    assert registered == set(NAMES) == {kind.op_name for kind in DECLARED.values()}
    words = "attention", "norm", "rotary", "linear", "matmul", "experts"
    assert [name for name in NAMES if not any(word in name for word in words)] == []


def test_a_schema_only_gains_arguments_with_defaults():
    """Stored programs name these ops. A new op or argument goes into the file, and nothing ever leaves it."""
    lines = Path(__file__).with_name("schemas.txt").read_text(encoding="utf-8").splitlines()
    stored = {schema.name.split("::")[1]: schema for schema in map(torch._C.parse_schema, lines)}
    assert set(stored) == set(NAMES)
    for name, old in stored.items():
        assert op(name)._schema.is_backward_compatible_with(old), name


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(device, name):
    sample = sample_of(device, name)
    arguments = [sample.get(argument.name, argument.default_value) for argument in op(name)._schema.arguments]
    for x in arguments if name in DIFFERENTIABLE else ():
        if torch.is_tensor(x) and x.is_floating_point():
            x.requires_grad_()
    assert set(torch.library.opcheck(op(name), tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_function_and_the_op_agree(name):
    torch.manual_seed(1)
    by_function = getattr(fusedops, name)(**samples("cpu")[name])
    torch.manual_seed(1)
    sample = samples("cpu")[name]
    by_op = op(name)(**sample)
    torch.testing.assert_close(by_function, (sample["q"], sample["k"]) if by_op is None else by_op, rtol=0, atol=0)


@pytest.mark.parametrize("name", PUBLIC)
def test_inference_mode(device, name):
    results = []
    for mode in (torch.no_grad, torch.inference_mode):
        torch.manual_seed(1)
        with mode():
            results.append(getattr(fusedops, name)(**sample_of(device, name)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
