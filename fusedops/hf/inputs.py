"""Finds what transformers' loop would give the model at each step, and refuses what ours cannot give."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

from fusedops.hf.step import Encoded, Names
from fusedops.internals.huggingface import advance, advances_as_usual
from fusedops.refusal import Refusal, require

# Inputs with an axis for the batch and one for the length, which every step gets unchanged.
STEADY_TENSORS = ("attention_mask", "token_type_ids")


@dataclass(frozen=True)
class StepInputs:
    mask: Tensor  # over the prompt
    positions: Tensor | None  # of the first step
    encoded: Encoded | None
    others: dict[str, Any]


class _UnreadableLayer(hf.DynamicLayer):
    """With its cache's length a model could act at one step alone, which neither the first nor the last would show."""

    def get_seq_length(self) -> int:
        raise Refusal("the model's inputs depend on its cache")


def read_inputs(model: Any, prompt: Tensor, arguments: dict[str, Any], names: Names, steps: int) -> StepInputs:
    """A model that prepares its own inputs is asked for its last step's too, which must follow from its first's."""
    require(advances_as_usual(model), "the model updates its own inputs between steps")
    first = _inputs_of_step(1, model, prompt, arguments, names)
    usual = getattr(model.prepare_inputs_for_generation, "__func__", None)
    if usual is not hf.GenerationMixin.prepare_inputs_for_generation:
        last = _inputs_of_step(steps, model, prompt, arguments, names)
        expected = dict(first)
        if names.mask in first:
            expected[names.mask] = F.pad(first[names.mask], (0, steps - 1), value=1)
        if names.positions in first:
            expected[names.positions] = first[names.positions] + steps - 1
        is_steady = last.keys() == expected.keys() and all(_is_same(last[name], expected[name]) for name in last)
        require(is_steady, "the model's inputs change on the way")

    mask, positions = first.pop(names.mask, None), first.pop(names.positions, None)
    mask = torch.ones_like(prompt) if mask is None else mask[:, :-1]
    encoded = _read_encoded(first.pop("encoder_outputs", None)) if model.config.is_encoder_decoder else None
    require(mask.shape == prompt.shape, "the mask is not the size of the prompt")
    require(positions is None or positions.shape[1:] == (1,), "the positions are not the last token's")
    for name, each in first.items():
        is_known = isinstance(each, bool | int) or (name in STEADY_TENSORS and each.dim() == 2)
        require(is_known and (name != "logits_to_keep" or each in (0, 1)), f"the model is given {name}")
    return StepInputs(mask, positions, encoded, first)


def _inputs_of_step(step: int, model: Any, prompt: Tensor, arguments: dict[str, Any], names: Names) -> dict[str, Any]:
    """All but the token and the cache."""
    cache: Any = hf.DynamicCache()
    cache.layers.append(_UnreadableLayer())
    cache = hf.EncoderDecoderCache(cache, hf.DynamicCache()) if model.config.is_encoder_decoder else cache
    later = advance(model, arguments | {names.cache: cache}, step)
    try:
        inputs = model.prepare_inputs_for_generation(F.pad(prompt, (0, step)), next_sequence_length=1, **later)
    except (AttributeError, LookupError, TypeError) as error:  # the cache that it is shown is empty
        raise Refusal(f"the model cannot prepare a step's inputs beforehand: {error!r}") from error
    inputs = {name: each for name, each in inputs.items() if each is not None}
    tokens = inputs.pop(names.tokens, None)
    require(inputs.pop(names.cache, None) is cache, "the model does not pass its cache on")
    require(tokens is not None and tokens.shape == (len(prompt), 1), "a step reads more than the last token")
    shapes = (getattr(inputs[name], "ndim", None) for name in (names.mask, names.positions) if name in inputs)
    require(all(axes == 2 for axes in shapes), "a token has several positions, or the mask more than two axes")
    return inputs


def _read_encoded(output: Any) -> Encoded:
    """Some encoders give a mask too. Their hidden states and attentions, which are tuples, are only for the caller."""
    require(isinstance(output, hf.utils.ModelOutput), "the encoder's output has no names")
    fields = {name: each for name, each in output.items() if name not in ("hidden_states", "attentions")}
    require(
        all(isinstance(each, Tensor) and each.dim() > 1 for each in fields.values()), "the encoder's output is unusual"
    )
    return Encoded(type(output), fields)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b)
    return a is b or (isinstance(a, int) and isinstance(b, int) and a == b)
