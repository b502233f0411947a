"""The stages of the rewrite, in order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node

from fusedops.internals.inductor import MULTIPLE, CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern
from fusedops.ops.linear.calls import LinearCacheRotaryCall, LinearCall, LinearRotaryCall, SiblingLinearCall
from fusedops.ops.norm.calls import AddNormCall, NormCall
from fusedops.ops.rotary.calls import CacheRotaryCall, RotaryCall
from fusedops.options import Options
from fusedops.patterns.adapters.match import spell_adapter
from fusedops.patterns.adapters.products import erase_stand_ins, read_adapters
from fusedops.patterns.attention import flex
from fusedops.patterns.attention import match as attention
from fusedops.patterns.attention.leftovers import unfused_attention
from fusedops.patterns.capture.exported import Exported
from fusedops.patterns.capture.flex import forget_spellings
from fusedops.patterns.capture.retrace import Retraced
from fusedops.patterns.experts import match as experts
from fusedops.patterns.experts.router import join_choice
from fusedops.patterns.graph.canonical import canonicalise
from fusedops.patterns.graph.edit import Edit, Editor
from fusedops.patterns.graph.layout import refresh_aliases
from fusedops.patterns.graph.nodes import CASTS, aten, has_bytes, is_opaque
from fusedops.patterns.linear import concatenations, loss, patches, plain, with_norm, with_rotary
from fusedops.patterns.linear import match as linear
from fusedops.patterns.linear.deferral import defer_logits
from fusedops.patterns.misses import near_miss
from fusedops.patterns.norm import match as norm
from fusedops.patterns.norm.joins import narrow_result
from fusedops.patterns.padding import skip_padding
from fusedops.patterns.quantised import layers
from fusedops.patterns.quantised.products import read_bytes
from fusedops.patterns.quantised.rounding import join_rounding
from fusedops.patterns.rotary import cache, head_norm, pieces
from fusedops.patterns.rotary import match as rotary
from fusedops.patterns.rotary.leftovers import unfused_rotary
from fusedops.patterns.training.finish import finish
from fusedops.refusal import NoMatch, Refusal, expect, require
from fusedops.report import PADDING, Report

Pattern = Callable[[Edit, Node], None]

# Each pattern starts from one op, its anchor. Attention goes first, so that rotary can swallow the casts it leaves.
PATTERNS: dict[str, Mapping[Any, Pattern]] = {
    "attention": {**attention.PATTERNS, **flex.PATTERNS},
    "rotary": rotary.PATTERNS,
    "norm": norm.PATTERNS,
    "linear": {**linear.PATTERNS, **loss.PATTERNS, **experts.PATTERNS},
}
LEFTOVERS = {"attention": unfused_attention, "rotary": unfused_rotary, "linear": experts.unfused_experts}


@dataclass(frozen=True)
class Join:
    """A fused op takes in more of its neighbours. That changes no count, and a refusal is not reported."""

    family: str  # the one that allows it
    anchors: tuple[Any, ...]
    pattern: Pattern
    in_training: bool = False  # what it makes has a gradient


# Before the patterns, which then find plain linears.
SPELLINGS = [
    Join("linear", linear.PRODUCTS, layers.spell_weight_only),
    Join("linear", layers.SCALED_PRODUCTS, layers.spell_float8),
]
ADAPTERS = [Join("linear", (aten.add,), spell_adapter, in_training=True)]
JOINS = [
    Join("linear", (aten.conv2d, aten.conv3d), patches.patches_as_rows),
    Join("rotary", (RotaryCall.op,), pieces.turn_each_piece),
    Join("rotary", (RotaryCall.op,), head_norm.join_head_norm),
    Join("norm", (NormCall.op, AddNormCall.op), narrow_result, in_training=True),
    Join("linear", (aten.linear,), plain.join_siblings, in_training=True),
    Join("linear", (aten.linear,), plain.take_few_rows),
    Join("linear", (AddNormCall.op,), plain.split_add_norm),
    Join("linear", (NormCall.op,), plain.join_input_norm),
    Join("rotary", (RotaryCall.op,), cache.join_cache_update),
]
SIBLINGS = (SiblingLinearCall.op, LinearRotaryCall.op, LinearCacheRotaryCall.op)
# These come after the padding is skipped, so the packer needs no rules for the ops that they make.
LATE_JOINS = [
    Join("linear", (aten.topk,), join_choice),
    Join("linear", (RotaryCall.op,), with_rotary.join_rotary, in_training=True),
    Join("rotary", (RotaryCall.op,), head_norm.join_row_norm),
    Join("linear", (aten.linear, LinearCall.op), read_adapters, in_training=True),
    Join("linear", (aten.linear, LinearCall.op), read_bytes),
    Join("linear", (aten.linear, LinearCall.op), concatenations.read_in_place),
    Join("linear", (NormCall.op, AddNormCall.op), with_norm.join_norm),
    Join("linear", (aten.linear, aten.addmm), plain.take_short_product, in_training=True),
    Join("linear", (aten.linear, aten.addmm), plain.take_long_product, in_training=True),
    Join("rotary", (CacheRotaryCall.op,), cache.count_at_the_end),
    Join("linear", (CacheRotaryCall.op,), with_rotary.join_cache_rotary),
    Join("linear", SIBLINGS, read_adapters, in_training=True),
    Join("linear", SIBLINGS, read_bytes),
    Join("norm", CASTS, join_rounding),
    Join("linear", (aten.cat,), concatenations.write_in_place),  # last, since no other join knows what it writes
]


def run(copy: Retraced | Exported, options: Options) -> Report:
    report = Report()
    for module in copy.modules:
        canonicalise(module.graph)
        if any(map(has_bytes, module.graph.nodes)):
            _join(module, SPELLINGS, options)
        if "linear" in options.families:
            report.skipped += [near_miss("linear", each) for each in layers.left_as_they_are(module.graph)]
        _join(module, ADAPTERS, options)
        report.add(_match(module, options))
    if options.defers_logits and "linear" in options.families and isinstance(copy, Retraced):
        report.deferrals = defer_logits(copy)
        report.fused["linear"] += len(report.deferrals)
    if not any(report.fused.values()):  # the copy is dropped, so a join would leave only its guards
        return report
    for module in copy.modules:
        _join(module, JOINS, options)
    if options.skip_padding:
        _skip_padding(copy, options, report)
    for module in copy.modules:
        _join(module, LATE_JOINS, options)
        erase_stand_ins(module.graph)
        finish(module.graph, options.families)
    return report


def _match(module: GraphModule, options: Options) -> Report:
    """Each family is one `PatternMatcherPass` of Inductor's."""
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
            report.skipped.insert(0, near_miss(family, refusal, anchor))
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
                report.skipped += [near_miss(family, each) for each in LEFTOVERS[family](module.graph, reported)]
    forget_spellings(module.graph)
    refresh_aliases(module.graph)
    return report


def _join(module: GraphModule, joins: list[Join], options: Options) -> None:
    editor = Editor(module.graph)
    for join in joins:
        if join.family in options.families and (join.in_training or not editor.trains):
            editor.join(join.anchors, join.pattern)
    refresh_aliases(module.graph)


def _skip_padding(copy: Retraced | Exported, options: Options, report: Report) -> None:
    graph = copy.modules[0].graph
    try:
        require(
            not copy.is_broken_off,
            "it ends at a graph break, and what follows may read padded rows",
            "fullgraph=True shows where; under DDP, use fusedops.optimize; FSDP2 breaks it at every layer",
        )
        require(
            not copy.checkpoints, "a checkpointed block holds a graph of its own, or DTensors", "turn checkpointing off"
        )
        with Edit(Editor(graph)) as edit:
            report.packed = skip_padding(edit, graph, options.has_cuda_graphs)
        report.too_small_to_pack = not report.packed
        refresh_aliases(graph)
    except Refusal as refusal:
        report.skipped.append(near_miss(PADDING, refusal))
