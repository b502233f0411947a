"""One architecture: run it eagerly and rewritten, and compare."""

import copy
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import GraphModule

from fusedops import Report, patterns
from fusedops.options import Options
from fusedops.report import FAILURE, PADDING
from sweep import tiny
from sweep.errors import error_but_for_padding, gradient_error, tensors_in, worst_error
from sweep.inputs import Inputs, guesses

TOLERANCE = 1e-4  # of each fp32 result's norm; a wrong rewrite of these weights is off by 1e-2 or more
GRADIENT_TOLERANCE = 1e-3
SKIPPED = "skipped"
SIGNALS = re.compile("pixel_values|input_features|input_values")

Candidate = tuple[Callable[[], Any], Callable[[Any], Iterable[Inputs]]]  # makes a model, and guesses at its inputs
Source = Callable[[str], Iterable[Candidate]]


@dataclass
class Outcome:
    architecture: str
    status: Literal["right", "wrong", "failed", "stock fails", "not built"]
    note: str = ""
    fused: dict[str, int] = field(default_factory=dict)
    attention_left: int = 0
    misses: dict[str, int] = field(default_factory=dict)
    error: float = 0.0
    text_only: bool = False  # it takes images or sound too, and was given neither
    padding: str = ""  # SKIPPED, or why it is computed; empty where no input is a padding mask
    gradient_error: float | None = None  # None where eager has no gradient, or no steady one


def in_transformers(architecture: str) -> Iterator[Candidate]:
    return ((partial(tiny.build, config), guesses) for config in tiny.configs(architecture))


def seeded(model: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    torch.manual_seed(0)
    return [x for x in tensors_in(model(**inputs)) if x.is_floating_point() and x.numel()]


def _is_text_only(model: Any, inputs: Inputs) -> bool:
    takes_signals = any(map(SIGNALS.fullmatch, inspect.signature(model.forward).parameters))
    return takes_signals and not any(map(SIGNALS.match, inputs))


def runnable(architecture: str, source: Source = in_transformers) -> tuple[Any, Inputs, list[Tensor]]:
    """The first model and inputs that give results, with images or sound if any do."""
    problems: list[Exception] = []
    text_only = None
    for make, guess in source(architecture):
        try:
            model = make()
            for inputs in guess(model):
                try:
                    found = model, inputs, seeded(model, inputs)
                except Exception as error:
                    problems.append(error)
                    continue
                if not found[2]:
                    problems.append(ValueError("it gives no floating-point result to compare"))
                    continue
                if not _is_text_only(model, inputs):
                    return found
                text_only = text_only or found
        except Exception as error:
            problems.append(error)
    if text_only:
        return text_only
    raise problems[0] if problems else ValueError("its inputs are of no known kind")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200]


def _attention_left(compiled: Callable[..., Any], inputs: Inputs) -> int:
    """Counted as it runs, so that code which Dynamo left out counts too. A router's softmax has two axes."""
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(**inputs)
    return sum(
        event.name == "aten::scaled_dot_product_attention"
        or (event.name == "aten::softmax" and len(event.input_shapes[0]) > 2)
        for event in profile.events()
    )


def _gradients(model: Any, call: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    """Of a random mix of the results, for each parameter."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    with torch.enable_grad():
        results = [x for x in seeded(call, inputs) if x.requires_grad]
        torch.manual_seed(1)
        loss = sum((x.nan_to_num(0, 0, 0) * torch.randn(x.shape)).sum() for x in results)
        return [*torch.autograd.grad(torch.as_tensor(loss), parameters, materialize_grads=True)]


def _eagers_own_spread(model: Any, inputs: Inputs, expected: list[Tensor]) -> Iterator[float]:
    """With the weights off by a rounding step. An input that crosses a ReLU's kink makes the gradient jump."""
    for seed in range(12):
        nudged = copy.deepcopy(model)
        torch.manual_seed(seed)
        for parameter in nudged.parameters():
            parameter.mul_(1 + torch.finfo().eps * torch.randn_like(parameter))
        yield gradient_error(_gradients(nudged, nudged, inputs), expected)


class Trial:
    """Fills in an outcome, one kind of run after another. Each returns whether it passed."""

    def __init__(self, outcome: Outcome, model: Any, inputs: Inputs, expected: list[Tensor]) -> None:
        self.outcome, self.model, self.inputs, self.expected = outcome, model, inputs, expected
        self.report = Report()

    def compiled(self, backend: str | Options) -> Callable[..., Any]:
        """With options, each graph is rewritten and then run as it is."""
        self.report = Report()

        def rewritten(module: GraphModule, _inputs: object) -> Callable[..., Any]:
            assert isinstance(backend, Options)
            self.report.add(patterns.rewrite(module, backend))
            module.recompile()
            return module.forward

        torch.compiler.reset()
        return torch.compile(self.model, backend=backend if isinstance(backend, str) else rewritten)

    def forward(self, backend: str | Options) -> bool:
        compiled = self.compiled(backend)
        self.outcome.error = worst_error(seeded(compiled, self.inputs), self.expected)
        if isinstance(backend, Options):
            self.outcome.fused = dict(self.report.fused)
            self.outcome.misses = dict(Counter(f"{miss.family}: {miss.reason}" for miss in self.report.skipped))
            self.outcome.attention_left = _attention_left(compiled, self.inputs)
        return self.outcome.error <= TOLERANCE

    def without_padding(self, backend: str | Options) -> bool:
        masks = [x for name, x in self.inputs.items() if "mask" in name and x.dim() == 2 and not x.all()]
        if not masks:
            return True
        actual = seeded(self.compiled(backend), self.inputs)
        reasons = (miss.reason for miss in self.report.skipped if miss.family == PADDING)
        self.outcome.padding = SKIPPED if self.report.packed else next(reasons, "no attention is fused")
        pairs = zip(actual, self.expected, strict=True)
        self.outcome.error = max(self.outcome.error, *(error_but_for_padding(*pair, masks) for pair in pairs))
        return self.outcome.error <= TOLERANCE

    def backward(self, backend: str | Options) -> bool:
        try:
            expected = _gradients(self.model, self.model, self.inputs)
        except Exception as error:
            self.outcome.note = f"eager has no gradient: {first_line(error)}"
            return True
        actual = _gradients(self.model, self.compiled(backend), self.inputs)
        distance = gradient_error(actual, expected)
        spread = _eagers_own_spread(self.model, self.inputs, expected)
        if distance > GRADIENT_TOLERANCE and any(distance <= 2 * each < math.inf for each in spread):
            self.outcome.note = f"eager's own gradient moves by about {distance:.0e} with the rounding"
            return True
        self.outcome.gradient_error = distance
        return distance <= GRADIENT_TOLERANCE


Step = Callable[[Trial, str | Options], bool]
STEPS = Trial.forward, Trial.without_padding, Trial.backward


def _passes_with_stock(trial: Trial, step: Step) -> bool:
    """Some models cannot be traced, and some take another path whenever they are."""
    try:
        return step(Trial(Outcome("", "right"), trial.model, trial.inputs, trial.expected), "aot_eager")
    except Exception:
        return False


@torch.no_grad()
def run(architecture: str, source: Source = in_transformers, steps: Iterable[Step] = STEPS) -> Outcome:
    torch.manual_seed(0)
    try:
        model, inputs, expected = runnable(architecture, source)
    except Exception as error:
        return Outcome(architecture, "not built", first_line(error))
    outcome = Outcome(architecture, "right", text_only=_is_text_only(model, inputs))
    trial = Trial(outcome, model, inputs, expected)
    for step in steps:
        try:
            if not step(trial, Options(skip_padding=step is Trial.without_padding)):
                outcome.status, outcome.note = "wrong", step.__name__
            elif failures := [miss.reason for miss in trial.report.skipped if FAILURE in miss.reason]:
                outcome.status, outcome.note = "failed", f"{step.__name__}: {failures[0]}"
                break
        except Exception as error:
            outcome.status, outcome.note = "failed", f"{step.__name__}: {first_line(error)}"
        if outcome.status != "right":
            outcome.status = outcome.status if _passes_with_stock(trial, step) else "stock fails"
            break
    return outcome
