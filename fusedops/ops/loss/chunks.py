"""The kernel of `_linear_cross_entropy`: the library's products around ours for the loss, a chunk of rows at a time."""

import math
from functools import reduce

import torch
from torch import Tensor

from fusedops.ops.call import Call
from fusedops.ops.library import TYPE_NUMBERS, library
from fusedops.ops.linear.matrices import addressable
from fusedops.ops.loss.calls import ChunkedLossCall, CountTargetsCall, LossLayer, RowLossCall
from fusedops.ops.registration import require_one_device

# The weight's gradient is rounded once for each chunk, so their number is bounded. Fewer rows would slow the products.
MOST_CHUNKS, LEAST_CHUNK_ROWS = 8, 1024
ROW_ALIGNMENT = 64  # elements
CLASS_PARTS = 8


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(f"linear_cross_entropy: {message}")


def check(call: LossLayer) -> None:
    x, weight, tensors = call.x, call.weight, call.tensors()
    require(x.dtype in TYPE_NUMBERS, f"x is {x.dtype}, but must be float32, float16 or bfloat16")
    require(x.dim() >= 1, "x is a scalar, but needs an axis of inputs")
    require(weight.dim() == 2 and weight.shape[0] > 0, "weight must be [classes, inputs], with at least one class")
    require(-math.inf < call.scale < math.inf, f"scale is {call.scale}, but must be finite")
    require(0 <= call.softcap < math.inf, f"softcap is {call.softcap}, but must be finite and not negative")
    require_one_device("linear_cross_entropy", call)
    wanted = {
        "weight": (x.dtype, (weight.shape[0], x.shape[-1])),
        "target": (torch.int64, x.shape[:-1]),
        "bias": (x.dtype, weight.shape[:1]),
        "row_weights": (torch.float32, x.shape[:-1]),
    }
    for name, (dtype, shape) in wanted.items():
        if (tensor := tensors.get(name)) is not None:
            require(tensor.dtype == dtype, f"{name} is {tensor.dtype}, but must be {dtype}")
            require(tensor.shape == shape, f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")


def _require_storage(call: Call) -> None:
    for name, tensor in call.tensors().items():
        is_freed = tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0
        require(not is_freed, f"{name} has no storage: it was freed or resized")


def count_targets(target: Tensor, ignore_index: int, classes: int) -> int:
    """A CUDA graph cannot read the targets, so there all count, and the kernel ignores rows one by one."""
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        return len(target)
    counted = target != ignore_index
    stray = counted & ((target < 0) | (target >= classes))
    count, strays = torch.stack([counted, stray]).sum(1).tolist()
    if strays:
        require(False, f"target holds {target[stray][0].item()}, but there are {classes} classes")
    return count


def _over_classes(gradients: Tensor, weight: Tensor) -> Tensor:
    """`gradients @ weight`. A CPU's BLAS may round each class's small term against the target's large one, so in fp32
    it sums them in parts.
    """
    parts = CLASS_PARTS if weight.is_cpu and weight.dtype == torch.float32 else 1
    pairs = zip(gradients.tensor_split(parts, 1), weight.tensor_split(parts), strict=True)
    return reduce(Tensor.add_, (torch.mm(a, b, out=a.new_empty(len(a), b.shape[1])) for a, b in pairs))


@torch.no_grad()
def in_chunks(call: ChunkedLossCall) -> tuple[Tensor, ...]:
    check(call)
    _require_storage(call)
    x, weight, bias = addressable(call.x), addressable(call.weight), call.bias
    losses, dx, d_weight, d_bias = call.fake()  # on real tensors, it allocates
    classes = len(weight)
    count = count_targets(call.target, call.ignore_index, classes) if call.count is None else int(call.count)
    rows = None if count == len(x) else torch.nonzero_static(call.target != call.ignore_index, size=count)[:, 0]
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
        weights = None if call.row_weights is None else call.row_weights[picked]
        losses[picked] = RowLossCall(
            logits=padded,
            classes=classes,
            target=call.target[picked],
            ignore_index=call.ignore_index,
            weights=weights,
            scale=call.scale,
            softcap=call.softcap,
        ).run()
        if call.for_x:
            dx[picked] = _over_classes(logits, weight)
        if call.for_weight:
            d_weight.addmm_(logits.T, part, beta=int(start > 0))
        if call.for_bias:
            bias_sums += logits.sum(0, dtype=torch.float32)
    return losses, dx, d_weight, d_bias.copy_(bias_sums)


def count_on_host(call: CountTargetsCall) -> Tensor:
    require(call.target.dtype == torch.int64 and call.target.dim() == 1, "target must be an int64 vector")
    _require_storage(call)
    return torch.tensor(count_targets(*call.arguments()), device="cpu")


library.impl("_linear_cross_entropy", lambda *args: in_chunks(ChunkedLossCall.bind(*args)), "CompositeExplicitAutograd")
library.impl(
    "_linear_count_targets", lambda *args: count_on_host(CountTargetsCall.bind(*args)), "CompositeExplicitAutograd"
)
