"""The ops' gradients, a file for each family."""

from fusedops.ops.backward import attention, linear, norm, rotary
from fusedops.ops.backward.autograd import TWINS

__all__ = ["TWINS", "attention", "linear", "norm", "rotary"]
