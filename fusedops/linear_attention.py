"""Hybrid models get their linear attention from flash-linear-attention. This is what happens without that package.

transformers then runs a Python loop over chunks of the sequence, which Dynamo would unroll for minutes.
"""

import sys
import warnings
from collections.abc import Iterable
from functools import cache

from torch import nn
from torch.fx import Graph

from fusedops.internals.patches import keep_from_tracing, stand_ins_for


def leave_loops_untraced(roots: Iterable[nn.Module]) -> None:
    """Under `optimize`. They run eagerly, and all around them is compiled."""
    from fusedops.compiler import is_optimizing  # it imports Inductor

    for source in {type(module).__module__ for root in roots for module in root.modules()}:
        for name, function in stand_ins_for("fla", sys.modules.get(source)):
            if name.startswith("chunk"):  # the others serve one token
                keep_from_tracing(function, is_optimizing)
                _advise()


def advise_if_unrolled(graph: Graph) -> None:
    if any(" in torch_chunk_" in (node.stack_trace or "") for node in graph.nodes):
        _advise()


@cache
def _advise() -> None:
    message = "this model's linear attention runs as a slow Python loop: for a GPU, pip install flash-linear-attention"
    warnings.warn(f"fusedops: {message}", stacklevel=1)
