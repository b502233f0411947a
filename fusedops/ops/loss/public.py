"""`linear_cross_entropy`, a composite of the private ops. It needs neither a fake nor an autograd kernel."""

from torch import Tensor

from fusedops.ops.library import library
from fusedops.ops.linear.matrices import as_matrix
from fusedops.ops.loss.calls import ChunkedLossCall, LossLayer
from fusedops.ops.loss.chunks import check, require
from fusedops.ops.loss.gradients import LinearLossGradient
from fusedops.ops.registration import needs_gradient, refuse_transforms
from fusedops.ops.sharding import call_on_shards, has_shards
from fusedops.ops.traits import lower_precision

library.define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, int ignore_index=-100, "
    "str reduction='mean', float scale=1.0, float softcap=0.0) -> Tensor"
)
library.impl("linear_cross_entropy", lambda *args: LinearLossCall.bind(*args).compose(), "CompositeImplicitAutograd")


class LinearLossCall(LossLayer, op="linear_cross_entropy"):
    reduction: str = "mean"

    autocast = lower_precision()

    def compose(self) -> Tensor:
        target, reduction, tensors = self.target, self.reduction, list(self.tensors().values())
        if has_shards(tensors):
            return call_on_shards(self)
        require(reduction in ("mean", "sum", "none"), f"reduction is {reduction!r}, but must be mean, sum or none")
        check(self)
        refuse_transforms(self.op_name, tensors)
        by_row = self.replace(x=as_matrix(self.x), target=target.reshape(-1), reduction="mean").to(ChunkedLossCall)
        count = (target != self.ignore_index).sum() if reduction == "mean" else target.new_ones(())
        if not needs_gradient(*tensors):
            losses = by_row.run()[0]
            return losses.view(target.shape) if reduction == "none" else losses.sum() / count
        if reduction == "none":
            return LinearLossGradient.apply(by_row).view(target.shape).clone()
        row_weights = (1 / count.float()).expand(target.numel())
        return LinearLossGradient.apply(by_row.replace(row_weights=row_weights)) + 0 / count  # a mean of nothing is NaN
