"""The loss's private ops."""

import torch
from torch import Tensor

from fusedops.ops.call import Call, Operand
from fusedops.ops.library import library
from fusedops.ops.traits import Lowering

library.define(
    "_linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, "
    "Tensor? row_weights=None, bool for_x=False, bool for_weight=False, bool for_bias=False, "
    "float scale=1.0, float softcap=0.0, Tensor? count=None) -> (Tensor, Tensor, Tensor, Tensor)"
)
library.define("_linear_count_targets(Tensor target, int ignore_index, int classes) -> Tensor")


class LossLayer(Call):
    x: Operand
    weight: Operand
    bias: Operand | None = None
    target: Operand
    ignore_index: int = -100
    scale: float = 1.0
    softcap: float = 0.0


class ChunkedLossCall(LossLayer, op="_linear_cross_entropy"):
    """Gives each row's loss, and the wanted gradients of their sum under `row_weights`. The others are empty."""

    row_weights: Operand | None = None
    for_x: bool = False
    for_weight: bool = False
    for_bias: bool = False
    count: Operand | None = None  # a `CountTargetsCall`'s result, which spares the host a wait

    lowering = Lowering.ANY_STRIDES
    on_host = ("count",)

    def fake(self) -> tuple[Tensor, ...]:
        x, weight = self.x, self.weight
        wanted = ((x.shape, self.for_x), (weight.shape, self.for_weight), (weight.shape[0], self.for_bias))
        gradients = (x.new_empty(shape if needed else 0) for shape, needed in wanted)
        return x.new_empty(x.shape[0], dtype=torch.float32), *gradients


class CountTargetsCall(Call, op="_linear_count_targets"):
    """Checks the targets. Gives the number that are not ignored, on the host, which waits for it."""

    target: Operand
    ignore_index: int
    classes: int

    def fake(self) -> Tensor:
        return self.target.new_empty((), device="cpu")


class Logits(Call):
    logits: Operand
    target: Operand
    ignore_index: int


class RowLossCall(Logits, op="_linear_loss"):
    """Gives each row's loss. With `weights`, the logits are overwritten by their gradient."""

    classes: int
    weights: Operand | None = None
    scale: float = 1.0
    softcap: float = 0.0

    def fake(self) -> Tensor:
        return self.logits.new_empty(self.logits.shape[0], dtype=torch.float32)


class LogSumsCall(Logits, op="_linear_log_sums"):
    """Gives each row's log-sum-exp as two terms: its largest logit, and the rest."""

    lowering = Lowering.ANY_STRIDES

    def fake(self) -> Tensor:
        return self.logits.new_empty(self.logits.shape[0], 2, dtype=torch.float32)
