"""The half of a step that goes from logits to a token, and to the test for the end."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from fusedops.decoding.rules import History, Rule, draw

PIECE = 1024  # tokens of the vocabulary


class Status(IntEnum):
    RUNNING = 0
    FINISHED = 1
    NO_PROBABILITIES = 2


@dataclass(frozen=True)
class Choice:
    """All that it reads and writes, but for the rules."""

    logits: Tensor  # [batch, vocabulary], fp32
    scores: Tensor | None  # the same after the rules, if the caller wants them
    history: History
    uniforms: Tensor | None  # [capacity, batch], if tokens are drawn
    is_end: Tensor  # a flag for each token of the vocabulary
    pad: Tensor
    is_running: Tensor  # [batch]
    last: Tensor  # [batch, 1]: the newest tokens
    report: Tensor  # those, and then a `Status`: all that the host reads


def best_tokens(scores: Tensor) -> Tensor:
    """`argmax`, in two steps on a GPU, where Inductor would give a whole row to one SM."""
    if not scores.is_cuda:
        return scores.argmax(1)
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % PIECE), value=-torch.inf)
    values, places = padded.unflatten(1, (-1, PIECE)).max(2)
    piece = values.argmax(1, keepdim=True)
    return (piece * PIECE + places.gather(1, piece))[:, 0]


def choose(choice: Choice, rules: tuple[Rule, ...]) -> None:
    scores, history = choice.logits, choice.history
    place = history.length.view(1)
    for rule in rules:
        scores = rule(scores, history)
    if choice.scores is not None:
        choice.scores.copy_(scores)
    if choice.uniforms is None:
        tokens, is_sound = best_tokens(scores), None
    else:
        tokens, is_sound = draw(scores, choice.uniforms.index_select(0, place)[0])
    is_running = choice.is_running & ~choice.is_end[tokens]
    tokens = tokens.where(choice.is_running, choice.pad)
    status = torch.where(is_running.any(), int(Status.RUNNING), int(Status.FINISHED))
    if is_sound is not None:
        status = status.where(is_sound, int(Status.NO_PROBABILITIES))
    history.tokens.index_copy_(1, place, tokens[:, None])
    history.length.add_(1)
    choice.is_running.copy_(is_running)
    choice.last.copy_(tokens[:, None])
    choice.report.copy_(torch.cat([tokens, status.view(1)]))
