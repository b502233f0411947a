"""Reads transformers' mask function as a band, padding and documents, so that no dense mask is made where those do."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import masking_utils as hf

from fusedops.hf.compact_mask import CompactMask, Form, typed
from fusedops.internals.huggingface import runs_on_sdpa

Rule = Callable[..., Any]

# What one factory returns always has the same code, and differs in what it has captured.
CONJUNCTION = hf.and_masks().__code__
WINDOW = hf.sliding_window_overlay(0).__code__
TWO_SIDED_WINDOW = hf.sliding_window_bidirectional_overlay(0).__code__
DOCUMENTS = hf.packed_sequence_mask_function(torch.empty(0)).__code__
_by_position = getattr(hf, "remap_positions_for_packed_sequence", None)  # transformers 5.17 lacks it
BY_POSITION = _by_position and _by_position(hf.causal_mask_function, torch.empty(0)).__code__


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Rule = hf.causal_mask_function,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    config: object = None,
    **_: Any,
) -> Tensor | None:
    def dense(rule: Rule, padding: Tensor | None) -> Any:
        sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        places = {"q_offset": q_offset, "kv_offset": kv_offset, "device": device, "use_vmap": use_vmap}
        return hf.sdpa_mask(**sizes, **places, mask_function=rule, attention_mask=padding, allow_is_causal_skip=False)

    dtype = torch.bool if is_written_for_sdpa(type(config)) else dtype
    # The rewrite splits a traced mask itself. A static cache has its length on the device, and a step's mask is small.
    if torch.compiler.is_compiling() or (q_length == 1 and isinstance(q_offset, Tensor)):
        return typed(dense(mask_function, attention_mask), dtype)

    lows, highs, others = _read(mask_function)
    hides_by_place = lows or highs or others
    if allow_is_bidirectional_skip and not hides_by_place and (attention_mask is None or attention_mask.all()):
        return None
    shift = int(q_offset) - int(kv_offset) - (kv_length - q_length)
    band = max(lows) + shift if lows else None, min(highs) + shift if highs else None
    shape = batch_size, 1, q_length, kv_length
    is_square = q_length == kv_length and shift == kv_offset == 0
    if len(others) == 1 and attention_mask is None and is_square:
        offsets = _document_offsets(others[0], batch_size, q_length)
        if offsets is not None:
            return CompactMask.of(shape, Form(dtype, *band, "documents"), offsets)
    if others:
        return CompactMask.of(shape, Form(dtype, *band, "mask"), dense(hf.and_masks(*others), attention_mask))
    if attention_mask is None:
        return CompactMask.of(shape, Form(dtype, *band), torch.empty(0, device=device))
    padding: Any = hf.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    keys = padding[:batch_size, None, None, kv_offset : kv_offset + kv_length]
    return CompactMask.of(shape, Form(dtype, *band, "mask"), keys.bool())


@torch.compiler.assume_constant_result
def is_written_for_sdpa(config_class: type) -> bool:
    return _all_are_written_for_sdpa(config_class.__module__.rpartition(".")[0])


@cache
def _all_are_written_for_sdpa(package: str) -> bool:
    """A mask function sees only a configuration. The models that use one are defined beside it."""
    models = [model for model in _subclasses(PreTrainedModel) if model.__module__.rpartition(".")[0] == package]
    return bool(models) and all(map(runs_on_sdpa, models))


def _subclasses(base: Any) -> Iterator[type]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


def _read(mask_function: Rule) -> tuple[list[int], list[int], list[Rule]]:
    """The lower and upper bounds on `key - query`, and the rules that are no such bound."""
    lows, highs, others = [], [], []
    for rule in _by_index([*_conjuncts(mask_function)]):
        if rule is hf.causal_mask_function:
            highs.append(0)
        elif isinstance(window := _captured(rule, WINDOW), int):
            lows.append(1 - window)
        elif isinstance(reach := _captured(rule, TWO_SIDED_WINDOW), int):
            lows.append(-reach)
            highs.append(reach)
        elif rule is not hf.bidirectional_mask_function:
            others.append(rule)
    return lows, highs, others


def _by_index(rules: list[Rule]) -> Iterator[Rule]:
    """A band over positions is one over indices, where the rules keep a query to a run of consecutive positions."""
    documents = [numbers for rule in rules if (numbers := _captured(rule, DOCUMENTS)) is not None]
    for rule in rules:
        if BY_POSITION and getattr(rule, "__code__", None) is BY_POSITION:
            captured = inspect.getclosurevars(rule).nonlocals
            inner, positions = captured["mask_function"], captured["position_ids"]
            if not _read(inner)[2] and any(_counts_up(positions, numbers) for numbers in documents):
                yield from _conjuncts(inner)
                continue
        yield rule


def _counts_up(positions: Tensor, documents: Tensor) -> bool:
    if positions.shape != documents.shape:
        return False
    steps = documents.diff()
    return bool(((steps > 0) | ((steps == 0) & (positions.diff() == 1))).all())


def _conjuncts(rule: Rule) -> Iterator[Rule]:
    if (parts := _captured(rule, CONJUNCTION)) is None:
        yield rule
    else:
        for part in parts:
            yield from _conjuncts(part)


def _captured(rule: Any, code: object) -> Any:
    """The one value that a rule with this code has captured, or None for any other rule."""
    is_of_kind = getattr(rule, "__code__", None) is code and len(rule.__closure__) == 1
    return rule.__closure__[0].cell_contents if is_of_kind else None


def _document_offsets(rule: Rule, batch: int, length: int) -> Tensor | None:
    """None unless the rule keeps apart documents that each lie in one piece."""
    numbers = _captured(rule, DOCUMENTS)
    if numbers is None or numbers.shape != (batch, length) or (numbers.diff() < 0).any():
        return None
    starts = (numbers.diff(prepend=numbers[:, :1] - 1) != 0).flatten()
    return torch.cat([starts, starts.new_ones(1)]).nonzero()[:, 0].int()
