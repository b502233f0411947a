"""The one tolerance: at most twice PyTorch's own error against fp64, plus one rounding step."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedops
from tests import reference


def widen(values):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, values)


def assert_accurate(actual, pytorch, exact):
    """`pytorch` is the same computation in the same types as `actual`, and `exact` in wider ones."""
    for ours, theirs, truth in zip(*map(tree_leaves, (actual, pytorch, exact)), strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        if ours.numel() < 2**20:  # three copies cost less than a dozen waits for the GPU
            ours, theirs, truth = ours.cpu(), theirs.cpu(), truth.cpu()
        finite = truth.isfinite()
        assert torch.equal(ours.isnan(), truth.isnan()), "NaN is not where the reference has it"
        assert torch.equal(ours[truth.isinf()].to(truth.dtype), truth[truth.isinf()]), "an infinity was lost"
        if not finite.any():
            continue
        error = (ours - truth)[finite].abs().max().item()
        own_error = (theirs - truth)[finite].nan_to_num(0, 0, 0).abs().max().item()
        step = torch.finfo(ours.dtype).eps * truth[finite].abs().max().item()
        assert error <= 2 * own_error + step, f"error {error:.3g}; PyTorch's {own_error:.3g}; one step {step:.3g}"


def check_op(name, *args, **options):
    """Runs the op of this name beside its reference, and returns its result."""
    actual, plain = getattr(fusedops, name)(*args, **options), getattr(reference, name)
    assert_accurate(actual, plain(*args, **options), plain(*widen(args), **widen(options)))
    return actual


def gradients(function, *args, **options):
    """The results, and each floating-point argument's gradient for a seeded one of theirs, which fits every type."""
    args, options = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), (args, options)
    )
    inputs = [x for x in tree_leaves((args, options)) if torch.is_tensor(x) and x.requires_grad]
    results, generator = tree_leaves(function(*args, **options)), torch.Generator().manual_seed(0)
    outer = [(torch.randn(y.shape, generator=generator) * 32).round().div(32).to(y) for y in results]
    return [y.detach() for y in results], torch.autograd.grad(results, inputs, outer, materialize_grads=True)


def check_gradients(name, *args, **options):
    """`check_op` for the results and the gradients, which it returns."""
    actual, plain = gradients(getattr(fusedops, name), *args, **options), getattr(reference, name)
    assert_accurate(actual, gradients(plain, *args, **options), gradients(plain, *widen(args), **widen(options)))
    return actual[1]
