"""What changes a step's scores, and how a token is drawn from them. None of it sorts the vocabulary.

A rule's settings are tensors, so that a new value needs no compile and no new CUDA graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Probabilities are summed as integers, in units of 2^-40 of the largest. So a sum is the same in any order.
WHOLE = 2.0**40
ODDS_BITS, BITS_A_PASS = 30, 5  # an fp32 number from 0 to 1, read as an integer, is under 2^30


@dataclass(frozen=True)
class History:
    tokens: Tensor  # [batch, capacity]
    length: Tensor  # how many of those are there


class Rule:
    def __call__(self, scores: Tensor, history: History) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Ban(Rule):
    """While `start <= length < stop`."""

    tokens: Tensor  # a flag for each token of the vocabulary
    start: Tensor
    stop: Tensor

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        applies = (self.start <= history.length) & (history.length < self.stop)
        return scores.masked_fill(self.tokens & applies, -torch.inf)


@dataclass(frozen=True)
class RepetitionPenalty(Rule):
    penalty: Tensor
    start: Tensor  # [batch, 1]: the first place that counts

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        batch, vocabulary = scores.shape
        places = torch.arange(history.tokens.shape[1], device=scores.device)
        tokens = history.tokens.clamp(max=vocabulary)  # a prompt may hold tokens that the model never makes
        tokens = tokens.where((self.start <= places) & (places < history.length), vocabulary)
        seen = scores.new_zeros(batch, vocabulary + 1, dtype=torch.bool).scatter(1, tokens, True)[:, :-1]
        return torch.where(scores < 0, scores * self.penalty, scores / self.penalty).where(seen, scores)


@dataclass(frozen=True)
class Temperature(Rule):
    temperature: Tensor

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return scores / self.temperature


@dataclass(frozen=True)
class MinP(Rule):
    share: Tensor

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        return scores.masked_fill(_odds(scores) < self.share, -torch.inf)


@dataclass(frozen=True)
class TopK(Rule):
    """All that tie with the k-th stay. With a `share`, top-p follows, and need only look among these k."""

    k: int
    share: Tensor | None = None

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        best = scores.topk(self.k).values
        scores = scores.masked_fill(scores < best[:, -1:], -torch.inf)
        if self.share is None:
            return scores

        def find_edge(_weights: Tensor, budget: Tensor) -> Tensor:
            weights = _weights_of(_odds(best))
            return best.where(weights.cumsum(1) - weights < budget, torch.inf).amin(1, keepdim=True)

        return _nucleus(scores, scores, self.share, find_edge)


@dataclass(frozen=True)
class TopP(Rule):
    share: Tensor

    def __call__(self, scores: Tensor, history: History) -> Tensor:
        ranks = _odds(scores).view(torch.int32)  # in the same order as the scores

        def find_edge(weights: Tensor, budget: Tensor) -> Tensor:
            """The highest rank at which the tokens from it upwards fill the budget, some bits at a time."""
            edge = torch.zeros_like(budget, dtype=torch.int32)
            digits = torch.arange(1, 1 << BITS_A_PASS, dtype=torch.int32, device=scores.device)
            for place in range(ODDS_BITS - BITS_A_PASS, -1, -BITS_A_PASS):
                is_in = ranks[:, None] >= (edge + digits * (1 << place))[:, :, None]
                fills = weights[:, None].where(is_in, 0).sum(2) >= budget
                edge = edge + fills.sum(1, keepdim=True, dtype=torch.int32) * (1 << place)
            return edge

        return _nucleus(scores, ranks, self.share, find_edge)


def _nucleus(scores: Tensor, ranks: Tensor, share: Tensor, find_edge: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Keeps each token that has less than `share` of the probability ahead of it.

    16-bit logits often tie. Of two that do the later is ahead, where transformers leaves that to an unstable sort.
    """
    weights = _weights_of(_odds(scores))
    budget = (weights.sum(1, keepdim=True) * share.double()).ceil().long().clamp(min=1)
    edge = find_edge(weights, budget)
    ahead = weights.where(ranks >= edge, 0).sum(1, keepdim=True) - weights.where(ranks == edge, 0).cumsum(1)
    return scores.masked_fill((ranks < edge) | ((ranks == edge) & (ahead >= budget)), -torch.inf)


def _odds(scores: Tensor) -> Tensor:
    """Each token's probability over the likeliest's."""
    return (scores - scores.amax(1, keepdim=True)).exp()


def _weights_of(odds: Tensor) -> Tensor:
    return (odds * WHOLE).long()


def draw(scores: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The token in whose share of [0, 1) each row's fp64 number falls, and whether all the rows have probabilities."""
    odds = _odds(scores)
    ends = _weights_of(odds).cumsum(1)
    total = ends[:, -1:]
    point = (uniform[:, None] * total).long().clamp(max=total - 1)
    return (ends <= point).sum(1).clamp(max=scores.shape[1] - 1), ~odds.isnan().any()
