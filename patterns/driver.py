"""Runs each family's patterns over a graph, as Inductor `PatternMatcherPass`es."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch.fx import GraphModule, Node

from fusedops.patterns import attention, linear, norm, rotary
from fusedops.patterns.canonical import canonicalise
from fusedops.patterns.edit import Edit, Editor
from fusedops.patterns.refusal import NoMatch, Refusal
from fusedops.patterns.retrace import Retraced
from fusedops.report import NearMiss, Report

Pattern = Callable[[Edit, Node], None]

# Each pattern starts from one op, its anchor. Attention goes first, so that rotary can swallow the casts it leaves.
PATTERNS: dict[str, Mapping[Any, Pattern]] = {
    "attention": attention.PATTERNS,
    "rotary": rotary.PATTERNS,
    "norm": norm.PATTERNS,
    "linear": linear.PATTERNS,
}


class RewriteFailed(UserWarning):
    """A fault in the rewrite itself. The graph still compiles, unchanged."""


def rewrite(module: GraphModule, families: Collection[str], keep: bool = True) -> Report:
    """Rewrites a graph of Dynamo's in place. It stays untouched if nothing is fused, or if `keep` is false."""
    try:
        retraced = Retraced(module)
        report = _fuse(retraced.aten, families)
    except Refusal as refusal:
        return Report(skipped=[NearMiss("graph", refusal.reason, refusal.advice)])
    except Exception as error:
        if type(error).__module__ == "torch._dynamo.exc":  # Dynamo steers itself with these
            raise
        miss = NearMiss("graph", f"the rewrite failed with {error!r}", "please report this, with the model")
        warnings.warn(f"fusedops: {miss}", RewriteFailed, stacklevel=2)
        return Report(skipped=[miss])
    if keep and any(report.fused.values()):
        retraced.put_back()
    return report


def _fuse(aten: GraphModule, families: Collection[str]) -> Report:
    canonicalise(aten.graph)
    editor, report = Editor(aten.graph), Report()

    def attempt(family: str, pattern: Pattern, match: Match, /, *_args: object, **_kwargs: object) -> None:
        anchor = match.output_node()
        try:
            with Edit(editor) as edit:
                pattern(edit, anchor)
            report.fused[family] += 1
        except Refusal as refusal:
            report.skipped.insert(0, NearMiss(family, refusal.reason, refusal.advice, *_place(anchor)))
        except NoMatch:
            pass

    for family, patterns in PATTERNS.items():
        if family in families:
            matcher = PatternMatcherPass(f"fusedops_{family}")
            for anchor, pattern in patterns.items():
                register = register_graph_pattern(CallFunctionVarArgs(anchor, users=MULTIPLE), pass_dict=matcher)
                register(partial(attempt, family, pattern))
            matcher.apply(aten)
    return report


def _place(node: Node) -> tuple[str, str]:
    """The node's module path, and the innermost line of source outside torch's own layers."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = re.sub(r"\._modules\['([^']*)'\]", r".\1", paths[-1]).partition(".")[2] if paths else ""
    lines = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in lines if "/torch/nn/" not in file]
    return module, own[-1] if own else ""
