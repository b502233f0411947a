"""`fusedops.explain`: what a compile would fuse, without generating any code."""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from fusedops.internals.modules import uncompiled
from fusedops.internals.patches import mend_transformers
from fusedops.options import Options
from fusedops.report import Report


def _call(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def explain(
    model: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Report:
    """Reports what `torch.compile(model, backend="fusedops", options=options)` does on these arguments.

    The model runs once, eagerly, under the caller's gradient and autocast modes. Print the report for a table.
    """
    from fusedops import patterns  # it imports Inductor, which takes seconds
    from fusedops.internals.tracing import dynamo_config, graph_break_reasons

    parsed, report = Options.parse(options), Report()
    mend_transformers()
    graphs: list[Report] = []

    def record(module: GraphModule, _inputs: object) -> Callable[..., Any]:
        graphs.append(patterns.rewrite(module, parsed, keep=False))
        report.add(graphs[-1])
        return module.forward

    # Dynamo files what it compiles under the code object. A copy keeps our entries from using up the model's limit.
    call = FunctionType(_call.__code__.replace(), globals())
    earlier = len(graph_break_reasons)
    with dynamo_config.patch(recompile_limit=dynamo_config.accumulated_recompile_limit):
        torch.compile(call, backend=record, dynamic=False)(uncompiled(model), args, kwargs)
    # Dynamo meets a break again in each function on the way down to it.
    frames = (each.user_stack[-1] for each in graph_break_reasons[earlier:] if each.user_stack)
    lines = dict.fromkeys(f"{frame.filename}:{frame.lineno}" for frame in frames)
    report.graph_breaks, report.first_break = len(lines), next(iter(lines), "")
    if parsed.skip_padding and parsed.has_cuda_graphs:
        packed = sum(graph.packed > 0 for graph in graphs)
        report.cuda_graphs = f"{len(graphs) - packed} of the model's {len(graphs)} graphs can run under one"
        report.cuda_graphs += ", since a graph that skips padding has other sizes on every call" * (packed > 0)
    return report
