"""Cross entropy over a vocabulary. The report counts it as `linear`."""

from fusedops.ops.loss import calls, chunks, gradients, public
from fusedops.ops.loss.functions import linear_cross_entropy

__all__ = ["calls", "chunks", "gradients", "linear_cross_entropy", "public"]
