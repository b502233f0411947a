"""Flash attention, and the plans of its masks."""

from fusedops.ops.attention import calls, gradients, in_place, released
from fusedops.ops.attention.functions import attention, attention_varlen

__all__ = ["attention", "attention_varlen", "calls", "gradients", "in_place", "released"]
