"""The loss's gradients, from x and the weight or from logits."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.gradient import Gradient, Tensors
from fusedops.ops.loss.calls import ChunkedLossCall, LogSumsCall

LEARNED = ("x", "weight", "bias")


class LinearLossGradient(Gradient[ChunkedLossCall]):
    """Gives each row's loss, or with `row_weights` their weighted sum.

    A sum's gradients are worked out with it, while the logits are at hand, and later only scaled. Otherwise the
    backward makes the logits again. So does fp16, whose gradients would vanish before a loss scale reached them.
    """

    understands = (*LEARNED, "target", "ignore_index", "row_weights", "scale", "softcap")

    def _run_for_gradients(self, call: ChunkedLossCall) -> tuple[Tensor, Tensors]:
        losses, *gradients = call.replace(**{f"for_{name}": name in self.needs for name in LEARNED}).run()
        return losses, dict(zip(LEARNED, gradients, strict=True))

    def forward(self, call: ChunkedLossCall) -> tuple[Any, Tensors]:
        self.is_early = call.row_weights is not None and call.x.dtype != torch.float16
        if self.is_early:
            losses, gradients = self._run_for_gradients(call)
            saved = {f"d_{name}": gradient for name, gradient in gradients.items()}
        else:
            losses, saved = call.replace(row_weights=None).run()[0], call.tensors()
        result = losses if call.row_weights is None else (losses * call.row_weights).sum()
        return result, saved

    def backward(self, call: ChunkedLossCall, saved: Tensors, *gradients: Any) -> Tensors:
        [outer] = gradients
        if self.is_early:
            return {name: saved[f"d_{name}"] * outer for name in LEARNED}
        row_weights = outer if call.row_weights is None else outer * call.row_weights
        return self._run_for_gradients(call.replace(row_weights=row_weights))[1]


class RowLossesGradient(Gradient[LogSumsCall]):
    """The forward is our kernel. The backward is one pointwise formula, for Inductor to fuse with its neighbours."""

    understands = ("logits", "target", "ignore_index")

    def forward(self, call: LogSumsCall) -> tuple[Any, Tensors]:
        log_sums, counted = call.run(), call.target != call.ignore_index
        saved = {"logits": call.logits, "classes": call.target[:, None], "counted": counted[:, None], "sums": log_sums}
        chosen = call.logits.gather(1, (call.target * counted)[:, None])[:, 0]
        return torch.where(counted, log_sums[:, 0] - chosen + log_sums[:, 1], 0), saved

    def backward(self, call: LogSumsCall, saved: Tensors, *gradients: Any) -> Tensors:
        logits, log_sums, [outer] = call.logits, saved["sums"], gradients
        weights = (logits - log_sums[:, :1] - log_sums[:, 1:]).exp()
        chosen = torch.arange(logits.shape[1], device=logits.device) == saved["classes"]
        return {
            "logits": torch.where(saved["counted"], (weights - chosen.float()) * outer[:, None], 0).to(logits.dtype)
        }


def train_cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """For logits that have to exist, because something else reads them too."""
    losses = RowLossesGradient.apply(LogSumsCall(logits=logits, target=target, ignore_index=ignore_index))
    if reduction == "none":
        return losses
    return losses.sum() / (target != ignore_index).sum() if reduction == "mean" else losses.sum()
