"""The text of docs/models.md."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version

from fusedops.report import FAMILIES
from sweep.libraries import NAMES
from sweep.trial import GRADIENT_TOLERANCE, SKIPPED, TOLERANCE, Outcome

Test = Callable[[Outcome], object]


def _is_right(outcome: Outcome) -> bool:
    return outcome.status == "right"


def _attends(outcome: Outcome) -> bool:
    return _is_right(outcome) and bool(outcome.fused["attention"] or outcome.attention_left)


IN_THE_TABLES: dict[str, Test] = {
    "Right, with all attention fused": lambda each: _attends(each) and not each.attention_left,
    "Right, with some attention left to Inductor": lambda each: _attends(each) and each.attention_left,
}
LISTED: dict[str, Test] = {
    "Right, with no softmax attention": lambda each: _is_right(each) and not _attends(each),
    "Wrong": lambda each: each.status == "wrong",
    "Failed where stock compilation works": lambda each: each.status == "failed",
    "Stock compilation fails or differs too": lambda each: each.status == "stock fails",
    "Not tried: the script cannot make a tiny model or its inputs": lambda each: each.status == "not built",
}
OF_THE_RIGHT: dict[str, Test] = {
    "Gradients were compared": lambda each: each.gradient_error is not None,
    "It took a padding mask, and ran with `skip_padding`": lambda each: each.padding,
    "The padding was then skipped": lambda each: each.padding == SKIPPED,
    "It takes images or sound too, but ran on text alone": lambda each: each.text_only,
}


def summary(outcome: Outcome) -> str:
    counts = [f"{outcome.fused}, {outcome.attention_left} left, error {outcome.error:.1e}"] if outcome.fused else []
    padding = outcome.padding and f"padding: {outcome.padding}"
    return "; ".join(filter(None, [*counts, *outcome.misses, padding, outcome.note]))


def _counts(title: str, tests: Mapping[str, Test], groups: Mapping[str, list[Outcome]]) -> str:
    rows = [
        f"| {label} | {' | '.join(str(sum(bool(test(each)) for each in group)) for group in groups.values())} |"
        for label, test in tests.items()
    ]
    return "\n".join([f"| {title} | {' | '.join(groups)} |", f"|---|{'--:|' * len(groups)}", *rows])


def _row(outcome: Outcome) -> str:
    name = outcome.architecture + ", text alone" * outcome.text_only
    counts = " | ".join(str(outcome.fused[family]) for family in FAMILIES)
    padding = outcome.padding and ("skipped" if outcome.padding == SKIPPED else "computed")
    reasons = [miss.partition(": ")[2] for miss in outcome.misses if miss.startswith(("attention", "graph"))]
    left = f"{outcome.attention_left}: {'; '.join(reasons) or 'not recognised'}" if outcome.attention_left else ""
    return f"| {name} | {counts} | {padding} | {left} |"


def _names(label: str, outcomes: Iterable[Outcome]) -> str:
    names = ", ".join(each.architecture for each in outcomes)
    return names and textwrap.fill(f"**{label}.** {names}.", 120, break_on_hyphens=False)


def _section(library: str, outcomes: list[Outcome]) -> str:
    heading = f"| Architecture | {' | '.join(map(str.capitalize, FAMILIES))} | Padding | Attention left |"
    table = "\n".join([heading, "|---|--:|--:|--:|--:|---|---|", *map(_row, filter(_attends, outcomes))])
    lists = (_names(label, filter(test, outcomes)) for label, test in LISTED.items())
    return "\n\n".join([f"## {library} {version(library)}", table, *filter(None, lists)])


def write(outcomes: Mapping[str, Outcome]) -> str:
    groups = {library: [outcomes[name] for name in sorted(names)] for library, names in NAMES.items()}
    right = {library: [*filter(_is_right, group)] for library, group in groups.items()}
    sections = "\n\n".join(_section(*each) for each in groups.items())
    return f"""# Models

`make sweep` writes this page. It builds each architecture of transformers, each transformer of diffusers and timm's
main families, with about two layers and random weights. It rewrites each under torch {version("torch")}, and runs the
rewritten graph on the CPU in fp32: as it is, with `skip_padding`, and with gradients. As a relative norm, each result
must be within {TOLERANCE:g} of eager's, and each parameter's gradient within {GRADIENT_TOLERANCE:g}. A gradient
that lies further off counts as not compared if eager's own moves half as far when the weights move by a rounding step.

{_counts("Architectures", IN_THE_TABLES | LISTED, groups)}

{_counts("Of those that are right", OF_THE_RIGHT, right)}

The tables below count fused ops, as `fusedops.explain` does for your own model. Their last column counts every softmax
over three or more axes that still ran, so it includes some that are not attention.

{sections}
"""
