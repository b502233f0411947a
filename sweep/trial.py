"""One architecture: run it eagerly and rewritten, and compare."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusedops import Report, patterns
from fusedops.cli.measure import relative_error
from fusedops.options import Options
from fusedops.report import FAILURE
from sweep import tiny
from sweep.inputs import guesses

TOLERANCE = 1e-4  # of each fp32 result's norm; a wrong rewrite of these weights is off by 1e-2 or more


@dataclass
class Outcome:
    architecture: str
    status: Literal["right", "wrong", "failed", "stock fails", "not built"]
    note: str = ""
    fused: dict[str, int] = field(default_factory=dict)
    attention_left: int = 0
    misses: dict[str, int] = field(default_factory=dict)
    error: float = 0.0


def tensors_in(result: Any) -> Iterator[Tensor]:
    """Of a model's output, and of the caches in it."""
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from tensors_in(part)
    elif "Cache" in type(result).__name__ or "Layer" in type(result).__name__:
        yield from tensors_in(vars(result))


def seeded(model: Callable[..., Any], inputs: Mapping[str, Tensor]) -> list[Tensor]:
    torch.manual_seed(0)
    return [x for x in tensors_in(model(**inputs)) if x.is_floating_point() and x.numel()]


def runnable(architecture: str) -> tuple[Any, dict[str, Tensor], list[Tensor]]:
    problems: list[Exception] = []
    for config in tiny.configs(architecture):
        try:
            model = tiny.build(config())
            for inputs in guesses(model):
                try:
                    return model, inputs, seeded(model, inputs)
                except Exception as error:
                    problems.append(error)
        except Exception as error:
            problems.append(error)
    raise problems[0] if problems else ValueError("its inputs are of no known kind")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200]


def _attention_left(compiled: Callable[..., Any], inputs: Mapping[str, Tensor]) -> int:
    """Counted as it runs, so that code which Dynamo left out counts too. A router's softmax has two axes."""
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(**inputs)
    return sum(
        event.name == "aten::scaled_dot_product_attention"
        or (event.name == "aten::softmax" and len(event.input_shapes[0]) > 2)
        for event in profile.events()
    )


def _error(actual: Tensor, expected: Tensor) -> float:
    finite = expected.isfinite()
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), finite):
        return float("inf")
    return 0.0 if torch.equal(actual[finite], expected[finite]) else relative_error(actual[finite], expected[finite])


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    return max(_error(*pair) for pair in zip(actual, expected, strict=True))


@torch.no_grad()
def run(architecture: str) -> Outcome:
    torch.manual_seed(0)
    try:
        model, inputs, expected = runnable(architecture)
    except Exception as error:
        return Outcome(architecture, "not built", first_line(error))

    report = Report()

    def rewritten(module: GraphModule, _inputs: object) -> Callable[..., Any]:
        report.add(patterns.rewrite(module, Options()))
        module.recompile()
        return module.forward

    torch.compiler.reset()
    try:
        compiled = torch.compile(model, backend=rewritten)
        actual = seeded(compiled, inputs)
        fused, misses = dict(report.fused), Counter(f"{miss.family}: {miss.reason}" for miss in report.skipped)
        left = _attention_left(compiled, inputs)
        worst = worst_error(actual, expected)
    except Exception as error:
        torch.compiler.reset()
        try:
            torch.compile(model, backend="aot_eager")(**inputs)
        except Exception:
            return Outcome(architecture, "stock fails", first_line(error))
        return Outcome(architecture, "failed", first_line(error))
    if worst > TOLERANCE:  # some models take another path whenever they are traced
        torch.compiler.reset()
        if worst_error(seeded(torch.compile(model, backend="eager"), inputs), actual) <= TOLERANCE:
            return Outcome(architecture, "stock fails", "tracing alone changes its result")
    if any(FAILURE in miss for miss in misses):
        return Outcome(architecture, "failed", "", fused, left, dict(misses), worst)
    return Outcome(architecture, "right" if worst <= TOLERANCE else "wrong", "", fused, left, dict(misses), worst)
