"""LayerNorm and RMSNorm."""

from fusedops.ops.norm import calls, gradients
from fusedops.ops.norm.functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = ["add_layer_norm", "add_rms_norm", "calls", "gradients", "layer_norm", "rms_norm"]
