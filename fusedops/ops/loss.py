"""A linear layer and the cross entropy of its logits, a chunk of rows at a time."""

from typing import Any, Literal

import torch
from torch import Tensor

from fusedops.ops.backward.autograd import first_derivative, needs_gradient, refuse_transforms
from fusedops.ops.backward.linear import addressable, as_matrix
from fusedops.ops.registry import TYPE_NUMBERS, fake, library, lower_precision_under_autocast, ops, require_one_device
from fusedops.ops.sharding import call_on_shards, has_shards

# The weight's gradient is rounded once for each chunk, so their number is bounded. Fewer rows would slow the products.
MOST_CHUNKS, LEAST_CHUNK_ROWS = 8, 1024
ROW_ALIGNMENT = 64  # elements

library.define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, int ignore_index=-100, "
    "str reduction='mean') -> Tensor"
)
# Each row's loss, and the wanted gradients of their sum under `row_weights`. The others are empty.
library.define(
    "_linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, "
    "Tensor? row_weights=None, bool for_x=False, bool for_weight=False, bool for_bias=False) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias).float(), target)`, without ever holding all the logits.

    Args:
        x: `[..., inputs]`.
        weight: `[classes, inputs]`.
        target: int64 `[...]`, each row's class.
        bias: `[classes]`.
        ignore_index: Rows with this target have no loss, and are not computed.
        reduction: `"mean"` is over the rows that are not ignored. `"none"` gives a loss for each row.

    Returns:
        The loss, in fp32.
    """
    return ops.linear_cross_entropy.default(x, weight, target, bias, ignore_index, reduction)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"linear_cross_entropy: {message}")


def _check(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, row_weights: Tensor | None = None) -> None:
    _require(x.dtype in TYPE_NUMBERS, f"x is {x.dtype}, but must be float32, float16 or bfloat16")
    _require(x.dim() >= 1, "x is a scalar, but needs an axis of inputs")
    _require(weight.dim() == 2 and weight.shape[0] > 0, "weight must be [classes, inputs], with at least one class")
    require_one_device("linear_cross_entropy", (x, weight, target, bias, row_weights))
    wanted = {
        "weight": (weight, x.dtype, (weight.shape[0], x.shape[-1])),
        "target": (target, torch.int64, x.shape[:-1]),
        "bias": (bias, x.dtype, weight.shape[:1]),
        "row_weights": (row_weights, torch.float32, x.shape[:-1]),
    }
    for name, (tensor, dtype, shape) in wanted.items():
        if tensor is not None:
            _require(tensor.dtype == dtype, f"{name} is {tensor.dtype}, but must be {dtype}")
            _require(tensor.shape == shape, f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")


def _counted_rows(target: Tensor, ignore_index: int, classes: int) -> Tensor | None:
    """None for all rows. A CUDA graph cannot read the targets, so there the kernel ignores rows one by one."""
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    counted = target != ignore_index
    stray = counted & ((target < 0) | (target >= classes))
    count, strays = torch.stack([counted, stray]).sum(1).tolist()
    if strays:
        _require(False, f"target holds {target[stray][0].item()}, but there are {classes} classes")
    return None if count == len(target) else torch.nonzero_static(counted, size=count)[:, 0]


def _empty_results(x: Tensor, weight: Tensor, _bias: Any, _target: Tensor, _ignored: int, *rest: Any) -> list[Tensor]:
    wanted = (*rest[1:], False, False, False)
    shapes = (x.shape, weight.shape, weight.shape[:1])
    gradients = (x.new_empty(shape if needed else (0,)) for shape, needed in zip(shapes, wanted, strict=False))
    return [x.new_empty(x.shape[0], dtype=torch.float32), *gradients]


@torch.no_grad()
def _in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    row_weights: Tensor | None = None,
    *wanted: bool,
) -> tuple[Tensor, ...]:
    _check(x, weight, target, bias, row_weights)
    for name, tensor in {"x": x, "weight": weight, "bias": bias, "target": target, "row_weights": row_weights}.items():
        is_freed = tensor is not None and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
        _require(not is_freed, f"{name} has no storage: it was freed or resized")
    x, weight = addressable(x), addressable(weight)
    losses, dx, d_weight, d_bias = _empty_results(x, weight, bias, target, ignore_index, row_weights, *wanted)
    for_x, for_weight, for_bias = (*wanted, False, False, False)[:3]
    classes = len(weight)
    rows = _counted_rows(target, ignore_index, classes)
    count = len(x if rows is None else rows)
    for result in [losses, dx] * (rows is not None) + [d_weight] * (count == 0):
        result.zero_()
    bias_sums = d_bias.new_zeros(d_bias.shape, dtype=torch.float32)

    step = max(-(-count // MOST_CHUNKS // 128) * 128, LEAST_CHUNK_ROWS)
    buffer = x.new_empty(min(step, count), -(-classes // ROW_ALIGNMENT) * ROW_ALIGNMENT)
    for start in range(0, count, step):
        picked = slice(start, start + step) if rows is None else rows[start : start + step]
        part = x[picked]
        padded = buffer[: len(part)]
        logits = padded[:, :classes]
        torch.mm(part, weight.T, out=logits) if bias is None else torch.addmm(bias, part, weight.T, out=logits)
        weights = None if row_weights is None else row_weights[picked]
        losses[picked] = ops._linear_loss.default(padded, classes, target[picked], ignore_index, weights)
        if for_x:
            dx[picked] = torch.mm(logits, weight, out=part.new_empty(part.shape))
        if for_weight:
            d_weight.addmm_(logits.T, part, beta=int(start > 0))
        if for_bias:
            bias_sums += logits.sum(0, dtype=torch.float32)
    return losses, dx, d_weight, d_bias.copy_(bias_sums)


class Losses(torch.autograd.Function):
    """Gives each row's loss, or with `row_weights` their weighted sum.

    A sum's gradients are worked out with it, while the logits are at hand, and later only scaled. Otherwise the
    backward makes the logits again. So does fp16, whose gradients would vanish before a loss scale reached them.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        x, *_, ctx.ignore_index, row_weights = args
        ctx.early = row_weights is not None and x.dtype != torch.float16
        wanted = (row_weights, *ctx.needs_input_grad[:3]) if ctx.early else ()
        losses, *gradients = ops._linear_cross_entropy.default(*args[:5], *wanted)
        result = losses if row_weights is None else (losses * row_weights).sum()
        ctx.save_for_backward(result, *(gradients if ctx.early else (*args[:4], row_weights)))
        return result

    @staticmethod
    @first_derivative
    def backward(ctx: Any, saved: Any, outer: Tensor) -> list[Tensor]:
        if ctx.early:
            return [gradient * outer for gradient in saved[1:]]
        _, *args, row_weights = saved
        outer = outer if row_weights is None else outer * row_weights
        return ops._linear_cross_entropy.default(*args, ctx.ignore_index, outer, *ctx.needs_input_grad[:3])[1:]


def _public(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    if has_shards((x, weight, target, bias)):
        return call_on_shards(ops.linear_cross_entropy.default, x, weight, target, bias, ignore_index, reduction)
    _require(reduction in ("mean", "sum", "none"), f"reduction is {reduction!r}, but must be mean, sum or none")
    _check(x, weight, target, bias)
    refuse_transforms("linear_cross_entropy", (x, weight, bias))
    args = as_matrix(x), weight, bias, target.reshape(-1), ignore_index
    count = (target != ignore_index).sum() if reduction == "mean" else target.new_ones(())
    if not needs_gradient(x, weight, bias):
        losses = ops._linear_cross_entropy.default(*args)[0]
        return losses.view(target.shape) if reduction == "none" else losses.sum() / count
    if reduction == "none":
        return Losses.apply(*args, None).view(target.shape).clone()
    return Losses.apply(*args, (1 / count.float()).expand(target.numel())) + 0 / count  # a mean of nothing is NaN


library.impl("linear_cross_entropy", _public, "CompositeImplicitAutograd")
library.impl("_linear_cross_entropy", _in_chunks, "CompositeExplicitAutograd")
fake("_linear_cross_entropy")(lambda *args: tuple(_empty_results(*args)))
fake("_linear_loss")(lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.float32))
fake("_linear_log_sums")(lambda logits, *_: logits.new_empty(logits.shape[0], 2, dtype=torch.float32))
lower_precision_under_autocast("linear_cross_entropy")
