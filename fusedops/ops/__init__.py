"""The ops under `torch.ops.fusedops`: typed wrappers, fakes, autograd and autocast, a file for each family."""

from fusedops.ops import attention, linear, norm, rotary

__all__ = ["attention", "linear", "norm", "rotary"]
