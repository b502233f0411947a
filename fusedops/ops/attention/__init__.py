"""Flash attention, and the plans of its masks."""

from fusedops.ops.attention import calls, gradients, released
from fusedops.ops.attention.functions import attention, attention_varlen

__all__ = ["attention", "attention_varlen", "calls", "gradients", "released"]
