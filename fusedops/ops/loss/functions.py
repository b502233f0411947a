"""A linear layer and the cross entropy of its logits, a chunk of rows at a time."""

from typing import Literal

from torch import Tensor

from fusedops.ops.library import ops


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    scale: float = 1.0,
    softcap: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias).float(), target)`, without ever holding all the logits.

    Args:
        x: `[..., inputs]`.
        weight: `[classes, inputs]`.
        target: int64 `[...]`, each row's class.
        bias: `[classes]`.
        ignore_index: Rows with this target have no loss, and are not computed.
        reduction: `"mean"` is over the rows that are not ignored. `"none"` gives a loss for each row.
        scale: Multiplies the logits.
        softcap: If not zero, each scaled logit `z` becomes `softcap * tanh(z / softcap)`.

    Returns:
        The loss, in fp32.
    """
    return ops.linear_cross_entropy.default(x, weight, target, bias, ignore_index, reduction, scale, softcap)
