"""Reads transformers' logits processors and stopping criteria as our rules. Any other, or a subclass, is refused."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from fusedops.decoding.loop import Search
from fusedops.decoding.rules import Ban, MinP, RepetitionPenalty, Rule, Temperature, TopK, TopP
from fusedops.internals.huggingface import pad_token
from fusedops.refusal import require

NEVER = 1 << 62


class Vocabulary:
    def __init__(self, logits: Tensor) -> None:
        (self.rows, self.size), self.device = logits.shape, logits.device

    def flags(self, *tokens: Tensor) -> Tensor:
        """Ids that lie outside the vocabulary do nothing."""
        flags = torch.zeros(self.size + 1, dtype=torch.bool, device=self.device)
        for each in tokens:
            ids = each.to(self.device, torch.long, non_blocking=each.is_cpu).flatten()
            flags.index_fill_(0, ids.where((ids >= 0) & (ids < self.size), self.size), True)
        return flags[:-1]

    def ban(self, tokens: Tensor, start: int = 0, stop: int = NEVER) -> Ban:
        return Ban(self.flags(tokens), _count(start), _count(stop))

    def penalty(self, penalty: float, start: Tensor | int | None) -> RepetitionPenalty:
        """From transformers 5.27 each row's start lies past its padding."""
        starts = start if isinstance(start, Tensor) else _count(start or 0).expand(self.rows)
        require(starts.shape == (self.rows,), "the penalty's starts are not one for each row")
        return RepetitionPenalty(_number(penalty), starts.long()[:, None])


def _count(value: int) -> Tensor:
    return torch.tensor(value, dtype=torch.long, device="cpu")


def _number(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")


RULES: dict[type, Callable[[Any, Vocabulary], Rule]] = {
    hf.MinLengthLogitsProcessor: lambda it, words: words.ban(it.eos_token_id, stop=it.min_length),
    hf.MinNewTokensLengthLogitsProcessor: lambda it, words: words.ban(
        it.eos_token_id, stop=it.prompt_length_to_skip + it.min_new_tokens
    ),
    hf.SuppressTokensLogitsProcessor: lambda it, words: words.ban(it.suppress_tokens),
    hf.SuppressTokensAtBeginLogitsProcessor: lambda it, words: words.ban(
        it.begin_suppress_tokens, it.begin_index, it.begin_index + 1
    ),
    hf.RepetitionPenaltyLogitsProcessor: lambda it, words: words.penalty(it.penalty, it.prompt_ignore_length),
    hf.TemperatureLogitsWarper: lambda it, _: Temperature(_number(it.temperature)),
    hf.TopKLogitsWarper: lambda it, words: TopK(min(it.top_k, words.size)),
    hf.TopPLogitsWarper: lambda it, _: TopP(_number(it.top_p, torch.float64)),
    hf.MinPLogitsWarper: lambda it, _: MinP(_number(it.min_p)),
}
# A processor or a criterion that has any other attribute comes from a later transformers, and may mean something else.
SETTINGS = {
    *("min_length", "min_new_tokens", "prompt_length_to_skip", "eos_token_id", "max_length", "max_position_embeddings"),
    *("suppress_tokens", "begin_suppress_tokens", "begin_index", "penalty", "prompt_ignore_length", "logits_indices"),
    *("cu_seq_lens_q", "temperature", "top_k", "top_p", "min_p", "filter_value", "min_tokens_to_keep"),
}


def check_search(processors: Sequence[Any], criteria: Sequence[Any]) -> None:
    for each in processors:
        is_usual = getattr(each, "filter_value", -torch.inf) == -torch.inf
        is_usual &= getattr(each, "min_tokens_to_keep", 1) == 1
        require(type(each) in RULES and is_usual, f"it has no rule for this {type(each).__name__}")
    for each in criteria:
        require(type(each) in (hf.MaxLengthCriteria, hf.EosTokenCriteria), f"it has no rule for {type(each).__name__}")
    for each in (*processors, *criteria):
        require(vars(each).keys() <= SETTINGS, f"it does not know every setting of {type(each).__name__}")
    require(any(type(each) is hf.MaxLengthCriteria for each in criteria), "the length has no limit")


def max_length(criteria: Sequence[Any]) -> int:
    return min(each.max_length for each in criteria if type(each) is hf.MaxLengthCriteria)


def read_search(processors: Sequence[Any], criteria: Sequence[Any], config: Any, logits: Tensor) -> Search:
    words = Vocabulary(logits)
    rules: list[Rule] = []
    for each in processors:
        rule = RULES[type(each)](each, words)
        if isinstance(rule, TopP) and rules and isinstance(rules[-1], TopK) and rules[-1].share is None:
            rules[-1] = replace(rules[-1], share=rule.share)
        else:
            rules.append(rule)
    ends, pad = [each.eos_token_id for each in criteria if type(each) is hf.EosTokenCriteria], pad_token(config)
    require(pad is not None or not ends, "there is an end token, but none to pad with")
    return Search(
        rules=rules,
        draws=bool(config.do_sample),
        is_end=words.flags(*ends),
        pad=_count(0) if pad is None else pad.view(()),
        max_length=max_length(criteria),
        keeps_logits=bool(config.return_dict_in_generate and config.output_logits),
        keeps_scores=bool(config.return_dict_in_generate and config.output_scores),
    )
