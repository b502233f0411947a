"""The text of docs/models.md."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
import transformers as hf

from fusedops.report import FAMILIES
from sweep.trial import TOLERANCE, Outcome


def summary(outcome: Outcome) -> str:
    counts = [f"{outcome.fused}, {outcome.attention_left} left, error {outcome.error:.1e}"] if outcome.fused else []
    return "; ".join(filter(None, [*counts, *outcome.misses, outcome.note]))


def _names(outcomes: Iterable[Outcome]) -> str:
    return textwrap.fill(", ".join(each.architecture for each in outcomes) + ".", 120, break_on_hyphens=False)


def _row(outcome: Outcome) -> str:
    counts = " | ".join(str(outcome.fused[family]) for family in FAMILIES)
    reasons = [miss.partition(": ")[2] for miss in outcome.misses if miss.startswith(("attention", "graph"))]
    left = f"{outcome.attention_left}: {'; '.join(reasons) or 'not recognised'}" if outcome.attention_left else ""
    return f"| {outcome.architecture} | {counts} | {left} |"


def write(outcomes: Sequence[Outcome]) -> str:
    outcomes = sorted(outcomes, key=lambda outcome: outcome.architecture)
    statuses = Counter(outcome.status for outcome in outcomes)
    right = [outcome for outcome in outcomes if outcome.status == "right"]
    attending = [outcome for outcome in right if outcome.fused["attention"] or outcome.attention_left]
    whole = sum(not outcome.attention_left for outcome in attending)
    lists = [
        ("Right, with no softmax attention", [outcome for outcome in right if outcome not in attending]),
        ("Wrong or failed", [outcome for outcome in outcomes if outcome.status in ("wrong", "failed")]),
        (
            "Stock compilation fails or differs too",
            [outcome for outcome in outcomes if outcome.status == "stock fails"],
        ),
        ("Not tried", [outcome for outcome in outcomes if outcome.status == "not built"]),
    ]
    rows, torch_version = "\n".join(map(_row, attending)), torch.__version__.partition("+")[0]
    return f"""# Models

`python -m sweep` writes this page. It builds each architecture of transformers {hf.__version__} with about two layers
and random weights, rewrites it under torch {torch_version}, and runs the rewritten graph on the CPU in fp32.
Each result must be within {TOLERANCE:g} of eager's, as a relative norm. Of a model that takes both text and images,
often only the text side runs.

| Architectures | Count |
|---|--:|
| Right, with all attention fused | {whole} |
| Right, with some attention left to Inductor | {len(attending) - whole} |
| Right, with no softmax attention | {len(right) - len(attending)} |
| Wrong | {statuses["wrong"]} |
| Failed where stock compilation works | {statuses["failed"]} |
| Stock compilation fails or differs too | {statuses["stock fails"]} |
| Not tried: the script cannot make a tiny model or its inputs | {statuses["not built"]} |

For your own model, `fusedops.explain` gives the same counts.

## Fused ops

The last column counts every softmax over three or more axes that still ran, so it includes some that are not attention.

| Architecture | {" | ".join(map(str.capitalize, FAMILIES))} | Attention left |
|---|--:|--:|--:|--:|---|
{rows}
""" + "".join(f"\n## {title}\n\n{_names(members)}\n" for title, members in lists if members)
