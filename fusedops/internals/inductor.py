"""Inductor and the partitioner. Importing this takes seconds."""

from typing import Any

import torch
from torch._functorch import config as partitioner_config
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.lowering import add_needs_realized_inputs, fallback_handler, make_fallback, register_lowering
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

__all__ = [
    "MULTIPLE",
    "CallFunctionVarArgs",
    "CustomGraphPass",
    "Match",
    "PatternMatcherPass",
    "compile_fx",
    "config",
    "partitioner_config",
    "register_graph_pattern",
]

# A key in a node's meta["custom"], in torch 2.13 and later. An older spelling is meta["memory_budget"].
REGION_BUDGET = "_region_activation_memory_budget"


def settings_of(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """torch's own wrapper expands the mode, and checks the options' names and types."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def reset_cuda_graphs() -> None:
    torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def lower_with_any_strides(op: Any) -> None:
    make_fallback(op, warn=False)


def lower_without_result_checks(op: Any) -> None:
    def lower(*args: Any, **kwargs: Any) -> Any:
        results = fallback_handler(op)(*args, **kwargs)
        for result in tree_leaves(results):
            result.data.data.skip_size_stride_alignment_checks = True
        return results

    add_needs_realized_inputs(op)
    register_lowering(op, type_promotion_kind=None)(lower)


def lower_without_cuda_graphs(op: Any, reason: str) -> None:
    def lower(*args: Any) -> Any:
        V.graph.disable_cudagraphs_reason = reason
        return fallback_handler(op)(*args)

    register_lowering(op, type_promotion_kind=None)(lower)
