"""Rotary position embedding."""

from fusedops.ops.rotary import calls, gradients, in_place
from fusedops.ops.rotary.functions import rotary, rotary_, rotary_tables

__all__ = ["calls", "gradients", "in_place", "rotary", "rotary_", "rotary_tables"]
