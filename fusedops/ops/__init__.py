"""The ops under `torch.ops.fusedops`: typed wrappers, fakes, autograd and autocast, a file for each family."""

from fusedops.ops import attention, backward, linear, loss, norm, rotary

__all__ = ["attention", "backward", "linear", "loss", "norm", "rotary"]
