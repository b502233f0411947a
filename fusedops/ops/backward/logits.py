"""Cross entropy of logits that have to exist, because something else reads them too."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.backward.autograd import first_derivative
from fusedops.ops.registry import ops


class _RowLosses(torch.autograd.Function):
    """The forward is our kernel. The backward is one pointwise formula, for Inductor to fuse with its neighbours."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
        log_sums, counted = ops._linear_log_sums.default(logits, target, ignore_index), target != ignore_index
        ctx.save_for_backward(logits, *(each[:, None] for each in (target, counted)), log_sums)
        chosen = logits.gather(1, (target * counted)[:, None])[:, 0]
        return torch.where(counted, log_sums[:, 0] - chosen + log_sums[:, 1], 0)

    @staticmethod
    @first_derivative
    def backward(ctx: Any, saved: Any, outer: Tensor) -> list[Tensor]:
        logits, target, counted, log_sums = saved
        weights = (logits - log_sums[:, :1] - log_sums[:, 1:]).exp()
        chosen = torch.arange(logits.shape[1], device=logits.device) == target
        return [torch.where(counted, (weights - chosen.float()) * outer[:, None], 0).to(logits.dtype)]


def train_cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    losses = _RowLosses.apply(logits, target, ignore_index)
    if reduction == "none":
        return losses
    return losses.sum() / (target != ignore_index).sum() if reduction == "mean" else losses.sum()
