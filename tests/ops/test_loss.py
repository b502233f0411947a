from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops.ops.loss.calls import ChunkedLossCall
from fusedops.ops.loss.chunks import in_chunks
from tests import reference
from tests.accuracy import assert_accurate, gradients, widen
from tests.tensors import random


@pytest.fixture
def inputs(device, dtype):
    def make(*rows, classes=1003, width=24, ignored=0.3):
        floats = partial(random, device=device, dtype=dtype)
        target = torch.randint(classes, rows, device=device).masked_fill(
            torch.rand(rows, device=device) < ignored, -100
        )
        return floats(*rows, width), floats(classes, width, scale=0.3), target, floats(classes)

    return make


def check(*args, **options):
    actual = gradients(fusedops.linear_cross_entropy, *args, **options)
    plain = partial(gradients, reference.linear_cross_entropy, **options)
    assert_accurate(actual, plain(*args), plain(*widen(args)))
    with torch.no_grad():
        torch.testing.assert_close(fusedops.linear_cross_entropy(*args, **options), actual[0][0])
    return actual


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [0.0, 0.3])
def test_reductions(inputs, reduction, ignored):
    check(*inputs(3, 50, ignored=ignored), reduction=reduction)


@pytest.mark.parametrize(("rows", "classes"), [(2500, 100), (12000, 17), (40, 40001), (5, 2)])
def test_sizes(inputs, rows, classes):
    check(*inputs(rows, classes=classes, ignored=0.1)[:3], reduction="sum")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("scale", "softcap"), [(0.3, 0.0), (-2.0, 0.0), (1.0, 1.5), (0.5, 30.0)])
def test_a_scale_and_a_softcap(inputs, reduction, scale, softcap):
    check(*inputs(3, 50), reduction=reduction, scale=scale, softcap=softcap)


@pytest.mark.parametrize(("name", "number"), [("scale", torch.inf), ("softcap", -1.0), ("softcap", torch.nan)])
def test_a_bad_scale_or_softcap_is_named(inputs, name, number):
    with pytest.raises(ValueError, match=f"{name} is {number}, but must be finite"):
        fusedops.linear_cross_entropy(*inputs(5), **{name: number})


def test_a_class_may_be_the_ignored_one(inputs):
    check(*inputs(90, classes=5, ignored=0), ignore_index=2)


@pytest.mark.parametrize("rows", [0, 20])
def test_with_no_row_left_the_mean_is_nan_and_the_gradients_zero(inputs, rows):
    [loss], found = gradients(fusedops.linear_cross_entropy, *inputs(rows, ignored=1))
    assert loss.isnan() and not any(x.any() for x in found)


def test_a_loss_scale_reaches_fp16_gradients_before_they_are_rounded(device):
    x, weight = (random(*shape, device=device, dtype=torch.float16, scale=0.1) for shape in [(4000, 16), (3000, 16)])
    args = x, weight, torch.randint(3000, (4000,), device=device)
    ours, plain = (
        partial(gradients, lambda *args, of=each: 4096 * of.linear_cross_entropy(*args))
        for each in (fusedops, reference)
    )
    assert_accurate(ours(*args)[1], plain(*args)[1], plain(*widen(args))[1])


class Products(TorchDispatchMode):
    """Looks inside the op, at the rows of each product and the largest tensor."""

    def __init__(self):
        super().__init__()
        self.rows, self.largest = 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.fusedops._linear_cross_entropy.default:
            with self:
                return in_chunks(ChunkedLossCall.bind(*args))
        result = op(*args, **kwargs or {})
        self.rows += len(args[0]) if op is torch.ops.fusedops._linear_loss.default else 0
        self.largest = max(self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x)), 0)
        return result


def test_it_holds_an_eighth_of_the_logits_and_skips_ignored_rows():
    x, weight, target = torch.randn(20000, 8), torch.randn(512, 8), torch.randint(512, (20000,))
    target[16384:] = -100
    with Products() as seen:
        gradients(fusedops.linear_cross_entropy, x, weight, target)
    assert (seen.rows, seen.largest) == (16384, 16384 * 512 // 8)


def test_an_exported_loss_runs_after_its_decomposition():
    class Head(torch.nn.Linear):
        def forward(self, x, target):
            return torch.nn.functional.cross_entropy(super().forward(x), target)

    head, args = Head(8, 50), (torch.randn(9, 8), torch.randint(50, (9,)))
    program = fusedops.rewrite(torch.export.export(head, args)).run_decompositions()
    assert "_linear_cross_entropy" in str(program.graph)
    torch.testing.assert_close(program.module()(*args), head(*args))


@pytest.mark.parametrize("stray", [-1, 1003])
def test_a_target_out_of_range_is_named(inputs, stray):
    x, weight, target, _ = inputs(9)
    target[4] = stray
    with pytest.raises(ValueError, match=f"target holds {stray}, but there are 1003 classes"):
        fusedops.linear_cross_entropy(x, weight, target)
