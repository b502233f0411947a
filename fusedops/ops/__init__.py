"""The ops under `torch.ops.fusedops`. A family's folder holds its public functions, declarations and gradients."""

from fusedops.ops import attention, linear, loss, norm, rotary

__all__ = ["attention", "linear", "loss", "norm", "rotary"]
