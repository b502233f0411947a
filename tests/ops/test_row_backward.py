"""The gradients of the norms, rotary and the products."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import fusedops
from tests import reference
from tests.accuracy import assert_accurate, check_gradients, gradients, widen
from tests.ops.samples import DIFFERENTIABLE, samples
from tests.tensors import LAYOUTS, random

NORMS = ["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"]


@pytest.fixture
def make(device, dtype):
    return partial(random, device=device, dtype=dtype)


def norm_inputs(name, make, *shape):
    return [make(*shape) for _ in range(1 + name.startswith("add"))] + [make(shape[-1]), make(shape[-1])]


@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm"])
@pytest.mark.parametrize(
    ("rows", "width"), [(9000, 64), (37, 7), (1500, 768), (9, 1001), (5, 8192), (3, 20000), (0, 8)]
)
def test_norm_sizes(make, name, rows, width):
    check_gradients(name, *norm_inputs(name, make, rows, width))


@pytest.mark.parametrize("name", NORMS)
def test_norms_with_and_without_a_gain(make, name):
    inputs = norm_inputs(name, make, 3, 11, 96)
    check_gradients(name, *inputs)
    check_gradients(name, *inputs[:-2], None)


def test_mixed_types_each_get_their_own(device):
    types = torch.bfloat16, torch.float32, torch.float32, torch.float16
    inputs = norm_inputs("add", partial(random, device=device, dtype=torch.float32), 40, 128)
    check_gradients("add_layer_norm", *map(torch.Tensor.to, inputs, types))


def test_layer_norm_holds_around_a_large_mean(device):
    x, weight, bias = norm_inputs("", partial(random, device=device, dtype=torch.float32), 16, 512)
    check_gradients("layer_norm", x + 10000, weight, bias)


@pytest.mark.parametrize("kept", [0, 1])
def test_only_one_result_of_add_norm_is_read(make, kept):
    inputs = norm_inputs("add", make, 20, 64)
    actual, plain, exact = (
        gradients(lambda *args, function=function: function(*args)[kept], *args)
        for function, args in [
            (fusedops.add_rms_norm, inputs),
            (reference.add_rms_norm, inputs),
            (reference.add_rms_norm, [x.double() for x in inputs]),
        ]
    )
    assert_accurate(actual, plain, exact)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [32, 5])
def test_rotary_and_its_tables(make, interleaved, pairs):
    q, k = (make(2, 9, heads, 64).transpose(1, 2) for heads in (4, 2))
    check_gradients("rotary", q, k, make(1, 1, 9, pairs), make(1, 1, 9, pairs), interleaved=interleaved)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations(make, activation):
    x, weight = make(3, 50, 72), make(136, 72, scale=0.25)
    if activation == "relu":  # whose slope must not hang on a rounding
        x, weight = x.round(), (8 * weight).round() / 8
    check_gradients("linear", x, weight, make(136).round(), activation=activation, residual=make(3, 50, 136))
    check_gradients("gated_linear", x, weight, make(136, 72, scale=0.1), activation=activation)


@pytest.mark.parametrize(
    "sizes", [(0, 8, 8), (1, 64, 64), (70, 33, 133), (2200, 72, 2056), (4100, 1024, 1912)], ids=str
)
def test_linear_sizes(make, device, sizes):
    rows, inputs, outputs = sizes
    if device == "cpu":
        rows, outputs = min(rows, 200), min(outputs, 300)
    x, weight = make(rows, inputs), make(outputs, inputs, scale=inputs**-0.5)
    check_gradients("linear", x, weight, make(outputs), activation="gelu")
    check_gradients("gated_linear", x, weight, make(outputs, inputs, scale=inputs**-0.5))


def test_a_transposed_weight_gets_a_gradient_of_its_own_layout(make):
    weight = make(64, 96, scale=0.1).T
    assert check_gradients("linear", make(40, 64), weight, activation="silu")[1].stride() == weight.stride()


@pytest.mark.parametrize("batch", [(), (3,), (2, 1)], ids=str)
def test_matmul(make, batch):
    a, b = make(3, 20, 40), make(*batch, 40, 24, scale=0.2)
    check_gradients("matmul", a, b, make(24), activation="gelu_tanh")
    check_gradients("matmul", a, b, make(24), make(20, 1), alpha=0.5, beta=-2.0, activation="silu")


@pytest.mark.parametrize("name", ["add_layer_norm", "rotary", "gated_linear"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_outer_gradient(device, name, layout):
    sample = samples(device)[name]
    first = next(iter(sample.values())).requires_grad_()
    results = tree_leaves(getattr(fusedops, name)(**sample))
    outer = [LAYOUTS[layout](torch.randn_like(y)) for y in results]
    actual, expected = (
        torch.autograd.grad(results, first, each, retain_graph=True)
        for each in (outer, [x.contiguous() for x in outer])
    )
    torch.testing.assert_close(actual, expected)


def test_frozen_weights_cost_no_product_and_keep_no_input():
    x, weight, saved = torch.randn(40, 64, requires_grad=True), torch.randn(32, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        y = fusedops.linear(x, weight, torch.randn(32), activation="gelu")
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 2 * 40 * 64 * 32 and x.shape not in saved


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_each_input_alone_gets_the_same_gradient(device, name):
    """What needs a gradient may choose the forward's kernel, and so its last bit. All get one outer gradient."""
    sample, plain = samples(device)[name], getattr(reference, name)
    floats = [key for key, x in sample.items() if torch.is_tensor(x) and x.is_floating_point()]
    pytorch, exact = plain(**sample), plain(**widen(sample))
    outer = [torch.randn_like(y) for y in tree_leaves(pytorch)]

    def gradients_of(keys):
        own = sample | {key: sample[key].detach().requires_grad_() for key in keys}
        results = tree_leaves(getattr(fusedops, name)(**own))
        assert_accurate(results, pytorch, exact)
        total = sum((y.float() * dy).sum() for y, dy in zip(results, outer, strict=True))
        return torch.autograd.grad(total, [own[key] for key in keys])

    torch.testing.assert_close([gradients_of([key])[0] for key in floats], list(gradients_of(floats)))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_derivative_is_an_error(name):
    """For each input alone, since one that the backward does not read is not saved."""
    sample = samples("cpu", torch.float32)[name]
    if name == "linear":
        sample["activation"] = "gelu"
    for key in (key for key, x in sample.items() if torch.is_tensor(x) and x.is_floating_point()):
        x = sample[key].detach().requires_grad_()
        y = tree_leaves(getattr(fusedops, name)(**sample | {key: x}))[0]
        [gradient] = torch.autograd.grad(y.sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(gradient.square().sum() + x.sum(), x)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_forward_mode_and_torch_func_are_errors(name):
    sample = samples("cpu", torch.float32)[name]
    key, x = next(iter(sample.items()))

    def total(x):
        return tree_leaves(getattr(fusedops, name)(**sample | {key: x}))[0].sum()

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(total, (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"no gradient under torch\.func"):
        torch.func.grad(total)(x)


def test_a_backward_inside_autocast_keeps_its_forwards_types():
    a, b = torch.randn(2, 3, 8, 8, requires_grad=True)
    y = fusedops.matmul(a, b, activation="gelu").sum()
    expected = torch.autograd.grad(y, a, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(y, a), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_autocast_gives_fp32_inputs_fp32_gradients(device, name):
    sample = samples(device, torch.float32)[name]
    with torch.autocast(device, torch.float16):
        actual, plain = (gradients(getattr(each, name), **sample)[1] for each in (fusedops, reference))
    exact = gradients(getattr(reference, name), **sample)[1]
    for ours, theirs, truth in zip(actual, plain, exact, strict=True):
        step = torch.finfo(torch.float16).eps * truth.norm()
        assert ours.dtype == torch.float32 and (ours - truth).norm() <= 2 * (theirs - truth).norm() + step
