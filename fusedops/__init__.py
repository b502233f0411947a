"""Fused kernels for transformers: `torch.compile(model, backend="fusedops")`, or the ops themselves."""

from fusedops.explanation import explain
from fusedops.export import rewrite
from fusedops.ops.attention import attention, attention_varlen
from fusedops.ops.experts import experts
from fusedops.ops.linear import gated_linear, linear, matmul
from fusedops.ops.loss import linear_cross_entropy
from fusedops.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fusedops.ops.rotary import rotary, rotary_, rotary_tables
from fusedops.optimization import optimize, restore
from fusedops.report import NearMiss, Report
from fusedops.switch import disable, enable

__all__ = [
    "NearMiss",
    "Report",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_varlen",
    "disable",
    "enable",
    "experts",
    "explain",
    "gated_linear",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "optimize",
    "restore",
    "rewrite",
    "rms_norm",
    "rotary",
    "rotary_",
    "rotary_tables",
]
