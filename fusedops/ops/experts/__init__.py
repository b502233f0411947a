"""Mixture-of-experts layers."""

from fusedops.ops.experts import calls, gradients
from fusedops.ops.experts.functions import experts

__all__ = ["calls", "experts", "gradients"]
