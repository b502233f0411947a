"""Matrix products, with what their kernels take in before and after."""

from fusedops.ops.linear import calls, gradients
from fusedops.ops.linear.functions import Activation, gated_linear, linear, matmul

__all__ = ["Activation", "calls", "gated_linear", "gradients", "linear", "matmul"]
