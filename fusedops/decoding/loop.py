"""From the prompt's logits to the last token."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from fusedops.decoding.choice import Choice, Status
from fusedops.decoding.replay import Repeater
from fusedops.decoding.rules import History, Rule
from fusedops.decoding.workspace import Workspace

LEAST_CAPACITY = 128
FIRST_ROOM = 256  # new tokens; a request for more grows its cache only if it gets that far


class Forward(Protocol):
    """The half of a step that goes from a token to logits."""

    def load(self, workspace: Workspace, capacity: int, choice: Choice) -> Callable[[], None]:
        """Moves the cache into the workspace, or makes it larger there. Returns the step."""


@dataclass(frozen=True)
class Search:
    rules: Sequence[Rule]
    draws: bool
    is_end: Tensor
    pad: Tensor
    max_length: int
    keeps_logits: bool
    keeps_scores: bool


@dataclass(frozen=True)
class Step:
    """What a step left, on its way to the host."""

    report: Tensor
    arrival: torch.cuda.Event | None
    logits: Tensor | None
    scores: Tensor | None

    @property
    def tokens(self) -> Tensor:
        return self.report[:-1]


class Loop:
    def __init__(self, workspace: Workspace, forward: Forward, choose: Callable[..., None], search: Search) -> None:
        self._workspace, self._forward, self._choose, self._search = workspace, forward, choose, search
        self._rules = tuple(self._kept(f"rule {index}", rule) for index, rule in enumerate(search.rules))
        # One number from torch's generator, however many steps run. Drawing on the host keeps that out of the graph.
        seed = int(torch.randint(1 << 62, (), device="cpu")) if search.draws else 0
        self._generator = torch.Generator().manual_seed(seed)

    def run(self, prompt: Tensor, logits: Tensor) -> Iterator[Step]:
        """Gives each step as soon as the host has its tokens. Under a CUDA graph the next is running by then."""
        length, max_length = prompt.shape[1], self._search.max_length
        capacity = _capacity_for(max(length + 1, min(length + FIRST_ROOM, max_length)))
        choice = self._load(prompt, logits, prompt.new_ones(len(prompt), dtype=torch.bool), capacity)
        self._choose(choice, self._rules)
        pending, repeat = deque([self._send(choice)]), None
        while True:
            length += 1
            while len(pending) > (length < max_length and _runs_ahead(repeat)):
                yield (step := _await(pending.popleft()))
                if step.report[-1] == Status.FINISHED:
                    return
            if length >= max_length:
                return
            if length == capacity:
                capacity, repeat = _capacity_for(min(2 * capacity, max_length)), None
                choice = self._load(choice.history.tokens.clone(), choice.logits, choice.is_running, capacity)
            repeat = repeat or self._repeater(choice, capacity)
            repeat()
            pending.append(self._send(choice))

    def _repeater(self, choice: Choice, capacity: int) -> Repeater:
        forward = self._forward.load(self._workspace, capacity, choice)

        def step() -> None:
            forward()
            self._choose(choice, self._rules)

        return Repeater(step, 2, self._workspace.recordings)

    def _load(self, tokens: Tensor, logits: Tensor, is_running: Tensor, capacity: int) -> Choice:
        space, search, (batch, length) = self._workspace, self._search, tokens.shape
        uniforms = None
        if search.draws:
            uniforms = space.empty("uniforms", (capacity, batch), torch.float64, varying=(0, 1))
            drawn = torch.rand(capacity - length, batch, dtype=torch.float64, device="cpu", generator=self._generator)
            uniforms[length:].copy_(drawn, non_blocking=True)
        return Choice(
            logits=space.empty("logits", logits.shape, torch.float32, varying=[0]).copy_(logits),
            scores=space.empty("scores", logits.shape, torch.float32, varying=[0]) if search.keeps_scores else None,
            history=History(
                space.extend("tokens", tokens.long(), 1, capacity), space.empty("length", (), torch.long).fill_(length)
            ),
            uniforms=uniforms,
            is_end=space.copy("is_end", search.is_end),
            pad=space.copy("pad", search.pad),
            is_running=space.copy("is_running", is_running, varying=[0]),
            last=space.copy("last", tokens[:, -1:].long(), varying=[0]),
            report=space.empty("report", [batch + 1], torch.long, varying=[0]),
        )

    def _kept(self, name: str, rule: Any) -> Any:
        """A tensor with two axes has a row for each text."""
        tensors = {each.name: x for each in fields(rule) if isinstance(x := getattr(rule, each.name), Tensor)}
        for field, x in tensors.items():
            tensors[field] = self._workspace.copy(f"{name} {field}", x, varying=[0] * (x.dim() == 2))
        return replace(rule, **tensors)

    def _send(self, choice: Choice) -> Step:
        report = choice.report.to("cpu", non_blocking=True, copy=True)
        return Step(
            report,
            torch.cuda.current_stream().record_event() if choice.report.is_cuda else None,
            choice.logits.clone() if self._search.keeps_logits else None,
            None if choice.scores is None else choice.scores.clone(),
        )


def _capacity_for(tokens: int) -> int:
    """Powers of two and the sizes half way between them, so that many requests share a graph."""
    unit = max(LEAST_CAPACITY, 1 << (tokens - 1).bit_length() >> 2)
    return -(-tokens // unit) * unit


def _runs_ahead(repeat: Repeater | None) -> bool:
    return repeat is not None and repeat.is_recorded


def _await(step: Step) -> Step:
    if step.arrival:
        step.arrival.synchronize()
        step = replace(step, report=step.report.clone(), arrival=None)  # pinned memory is slow to get, so it goes back
    if step.report[-1] == Status.NO_PROBABILITIES:
        raise RuntimeError("generate: no token can be drawn, because a row's scores hold NaN or +inf, or are all -inf")
    return step
