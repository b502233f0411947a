"""Runs each family's patterns over a graph, as Inductor `PatternMatcherPass`es."""

import re
import traceback
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fusedops.ops.registry import ops
from fusedops.options import Options
from fusedops.patterns import (
    attention,
    cache,
    head_norm,
    leftovers,
    linear,
    linear_norm,
    linear_rotary,
    loss,
    norm,
    patches,
    plain_linear,
    rotary,
    training,
)
from fusedops.patterns.canonical import canonicalise
from fusedops.patterns.edit import Edit, Editor
from fusedops.patterns.exported import Exported
from fusedops.patterns.guards import may_guard
from fusedops.patterns.layout import refresh_aliases
from fusedops.patterns.nodes import aten, is_opaque
from fusedops.patterns.padding import skip_padding
from fusedops.patterns.refusal import Limit, NoMatch, Refusal, expect, require
from fusedops.patterns.retrace import Retraced
from fusedops.report import FAILURE, PADDING, NearMiss, Report

Pattern = Callable[[Edit, Node], None]

# Each pattern starts from one op, its anchor. Attention goes first, so that rotary can swallow the casts it leaves.
PATTERNS: dict[str, Mapping[Any, Pattern]] = {
    "attention": attention.PATTERNS,
    "rotary": rotary.PATTERNS,
    "norm": norm.PATTERNS,
    "linear": {**linear.PATTERNS, **loss.PATTERNS},
}
LEFTOVERS = {"attention": leftovers.unfused_attention, "rotary": leftovers.unfused_rotary}


# Once the families are fused, their ops take in more of their neighbours. A join changes no count, and one that does
# not apply is no near miss. Each names the family that allows it.
Join = tuple[str, tuple[Any, ...], Pattern]
JOINS: list[Join] = [
    ("linear", (aten.conv2d,), patches.patches_as_rows),
    ("rotary", (ops._rotary,), head_norm.join_head_norm),
    ("norm", (ops._norm, ops._add_norm), norm.narrow_result),
    ("linear", (aten.linear,), plain_linear.join_siblings),
    ("linear", (aten.linear,), plain_linear.take_few_rows),
    ("linear", (ops._add_norm,), plain_linear.split_add_norm),
    ("linear", (ops._norm,), plain_linear.join_input_norm),
    ("rotary", (ops._rotary,), cache.join_cache_update),
]
# These come after the padding is skipped, which so needs no rules for what they make.
LATE_JOINS: list[Join] = [
    ("linear", (ops._rotary,), linear_rotary.join_rotary),
    ("linear", (ops._norm, ops._add_norm), linear_norm.join_norm),
    ("linear", (aten.linear, aten.addmm), plain_linear.take_short_product),
    ("linear", (aten.linear, aten.addmm), plain_linear.take_long_product),
    ("rotary", (ops._cache_rotary,), cache.count_at_the_end),
]
DIFFERENTIABLE_JOINS = (
    norm.narrow_result,
    plain_linear.join_siblings,
    plain_linear.take_short_product,
    plain_linear.take_long_product,
)


class RewriteFailed(UserWarning):
    """A fault in the rewrite itself. The graph still compiles, unchanged."""


def rewrite(module: GraphModule, options: Options, keep: bool = True) -> Report:
    """Rewrites a graph of Dynamo's in place. It stays untouched if nothing is fused, or if `keep` is false."""
    return rewrite_through(partial(Retraced, module), options, keep)


def rewrite_through(make_copy: Callable[[], Retraced | Exported], options: Options, keep: bool = True) -> Report:
    """The work is done on a copy in ATen, so that a failure leaves the original whole."""
    try:
        copy, report = _rewritten(make_copy, options)
    except Refusal as refusal:
        return Report(skipped=[_near_miss("graph", refusal)])
    except Exception as error:
        if type(error).__module__ == "torch._dynamo.exc":  # Dynamo steers itself with these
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


def _rewritten(make_copy: Callable[[], Retraced | Exported], options: Options) -> tuple[Retraced | Exported, Report]:
    copy, report = make_copy(), Report()
    for module in copy.modules:
        report.add(_fuse(module, options))
    if not any(report.fused.values()):  # the copy is dropped, so a join would leave only its guards
        return copy, report

    for module in copy.modules:
        _join(Editor(module.graph), JOINS, options)
        refresh_aliases(module.graph)
    if options.skip_padding:
        _skip_padding(copy, report)
    for module in copy.modules:
        _join(Editor(module.graph), LATE_JOINS, options)
        refresh_aliases(module.graph)
        training.finish(module.graph, options.families)
    return copy, report


def _join(editor: Editor, joins: list[Join], options: Options) -> None:
    for family, anchors, join in joins:
        if family in options.families and (join in DIFFERENTIABLE_JOINS or not editor.trains):
            editor.join(anchors, join)


def _fuse(module: GraphModule, options: Options) -> Report:
    canonicalise(module.graph)
    editor, report = Editor(module.graph), Report()
    reported: set[Node] = set()

    def attempt(family: str, pattern: Pattern, match: Match, /, *_args: object, **_kwargs: object) -> None:
        anchor = match.output_node()
        try:
            expect(not is_opaque(anchor))
            with Edit(editor) as edit:
                pattern(edit, anchor)
            report.fused[family] += 1
        except Refusal as refusal:
            report.skipped.insert(0, _near_miss(family, refusal, anchor))
            reported.add(anchor)
        except NoMatch:
            pass

    for family, patterns in PATTERNS.items():
        if family in options.families:
            matcher = PatternMatcherPass(f"fusedops_{family}")
            for anchor, pattern in patterns.items():
                register = register_graph_pattern(CallFunctionVarArgs(anchor, users=MULTIPLE), pass_dict=matcher)
                register(partial(attempt, family, pattern))
            matcher.apply(module)
            if family in LEFTOVERS:
                report.skipped += [_near_miss(family, each) for each in LEFTOVERS[family](module.graph, reported)]
    refresh_aliases(module.graph)
    return report


def _skip_padding(copy: Retraced | Exported, report: Report) -> None:
    graph = copy.modules[0].graph
    try:
        require(
            not copy.is_broken_off,
            "it ends at a graph break, and what follows may read padded rows",
            "fullgraph=True shows where; under DDP, set torch._dynamo.config.optimize_ddp = False",
        )
        require(not copy.checkpoints, "its layers are checkpointed", "turn gradient checkpointing off")
        with Edit(Editor(graph)) as edit:
            report.packed = skip_padding(edit, graph)
        refresh_aliases(graph)
    except Refusal as refusal:
        report.skipped.append(_near_miss(PADDING, refusal))


def rewrite_exported(program: ExportedProgram, options: Options) -> Report:
    token = may_guard.set(False)
    try:
        return rewrite_through(partial(Exported, program), options)
    finally:
        may_guard.reset(token)


def _near_miss(family: str, refusal: Refusal, anchor: Node | None = None) -> NearMiss:
    node = anchor or refusal.at
    module, line = _place(node) if node else ("", "")
    return NearMiss(family, refusal.reason, refusal.advice, module, line, isinstance(refusal, Limit))


def _place(node: Node) -> tuple[str, str]:
    """The node's module path, and the innermost line of source outside torch's own layers."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = re.sub(r"\._modules\['([^']*)'\]", r".\1", paths[-1]) if paths else ""
    module = re.sub(r"^[LG]\[[^.]*\.?", "", module)  # Dynamo starts from the variable that held the model
    lines = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in lines if "/torch/nn/" not in file]
    return module, own[-1] if own else ""
