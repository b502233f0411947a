"""Runs the pipeline on a copy of a graph, so that a failure leaves the original whole."""

import traceback
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fusedops.internals.tracing import is_dynamos_own
from fusedops.options import Options
from fusedops.patterns import pipeline
from fusedops.patterns.capture.exported import Exported
from fusedops.patterns.capture.retrace import Retraced
from fusedops.patterns.graph.guards import may_guard
from fusedops.patterns.misses import near_miss
from fusedops.refusal import Refusal
from fusedops.report import FAILURE, NearMiss, Report


class RewriteFailed(UserWarning):
    """A fault in the rewrite itself. The graph still compiles, unchanged."""


def rewrite(module: GraphModule, options: Options, keep: bool = True) -> Report:
    """Rewrites a graph of Dynamo's in place. It stays untouched if nothing is fused, or if `keep` is false."""
    return _rewrite_copy(partial(Retraced, module, opens_blocks=options.skip_padding), options, keep)


def rewrite_exported(program: ExportedProgram, options: Options) -> Report:
    token = may_guard.set(False)
    try:
        return _rewrite_copy(partial(Exported, program), options)
    finally:
        may_guard.reset(token)


def _rewrite_copy(make_copy: Callable[[], Retraced | Exported], options: Options, keep: bool = True) -> Report:
    try:
        copy = make_copy()
        report = pipeline.run(copy, options)
    except Refusal as refusal:
        return Report(skipped=[near_miss("graph", refusal)])
    except Exception as error:
        if is_dynamos_own(error):
            raise
        where = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{FAILURE} with {error!r} at {where.filename}:{where.lineno}"
        advice = (
            f"please report this message, with the model, its inputs' shapes and torch's version ({torch.__version__})"
        )
        miss = NearMiss("graph", reason, advice)
        warnings.warn(f"fusedops: this graph compiles unchanged, because {miss}", RewriteFailed, stacklevel=2)
        return Report(skipped=[miss])
    if keep and any(report.fused.values()):
        copy.put_back()
    return report
