"""Our attention on transformers' attention interface."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.compact_mask import CompactMask, arguments_for, band_of, is_intact, same_document
from fusedops.hf.masks import is_written_for_sdpa
from fusedops.internals.dispatch import without_python
from fusedops.ops.attention.calls import AttentionCall, DifferentiableAttentionCall
from fusedops.ops.attention.functions import named_lengths
from fusedops.ops.gradient import draw_seed
from fusedops.ops.registration import is_plain_eager, is_plain_inference, needs_gradient

_plain, _differentiable = without_python(AttentionCall.overload), DifferentiableAttentionCall.overload


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    sliding_window: object = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """A window is already in the mask. In sparse attention a query sees only its `indices`, where -1 is no key."""
    for name in _not_to_ignore(type(module)):
        if others.get(name) is not None:
            advice = 'keep its default attention, and compile it with backend="fusedops"'
            raise NotImplementedError(f'attn_implementation="fusedops" does not take this model\'s {name}: {advice}')
    if query.shape[0] == 1 != key.shape[0]:  # learned queries, which every sample shares
        query = query.expand(key.shape[0], -1, -1, -1)
    batch, _heads, queries, _dim = query.shape
    keys, mask = key.shape[2], attention_mask
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    options = {"scale": scaling, "softcap": softcap or 0.0, "dropout_p": dropout, "sinks": s_aux, "bias": position_bias}
    # A model hands its arguments to every attention in it, but these offsets are the decoder's own tokens'.
    documents = (
        cu_seq_lens_q.int() if cu_seq_lens_q is not None and is_causal and batch == 1 and queries == keys else None
    )

    if isinstance(mask, CompactMask) and is_intact(mask) and mask.shape[2:] == (queries, keys) and indices is None:
        rest = mask.form.rest
        if rest != "documents" and documents is None:
            return _attention(query, key, value, options | arguments_for(mask)).transpose(1, 2), None
        if rest != "mask" and position_bias is None and mask.shape[0] == batch:
            offsets = mask.rest if documents is None else documents
            return _attend_by_document(query, key, value, options | band_of(mask), offsets), None

    if mask is None and is_causal and queries > 1 and is_written_for_sdpa(type(getattr(module, "config", None))):
        options["highest_offset"] = 0  # as sdpa reads it; eager attention hides nothing
    if mask is not None and mask.shape[-1] > keys:
        mask = mask[..., :keys]
    if documents is not None:
        mask = _narrowed(mask, same_document(documents, batch, keys))
    if indices is not None:
        hidden = query.new_zeros(batch, 1, queries, 1 + keys, dtype=torch.bool)
        mask = _narrowed(mask, hidden.scatter(-1, 1 + indices[:, None].long(), True)[..., 1:])
    return _attention(query, key, value, options | {"mask": mask}).transpose(1, 2), None


@torch.compiler.assume_constant_result
def _not_to_ignore(module_class: type) -> tuple[str, ...]:
    """A model hands on all its caller's keywords. Those that change the result are named by its own eager attention."""
    return "block_indices", *_eager_arguments(module_class)


@cache
def _eager_arguments(module_class: type) -> list[str]:
    found = (getattr(inspect.getmodule(each), "eager_attention_forward", None) for each in module_class.__mro__)
    return [name for function in found if function for name in inspect.signature(function).parameters]


def _attend_by_document(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], offsets: Tensor) -> Tensor:
    batch, _heads, length, _dim = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    return _attention(q, k, v, options | named_lengths(offsets, offsets, length, length)).unflatten(0, (batch, length))


def _attention(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """An uncompiled model waits for the host, so a plain call passes by the op's Python layers."""
    if torch.compiler.is_compiling():
        return _differentiable(q, k, v, **options)[0]
    if not options["dropout_p"] and is_plain_inference(q):
        return _plain(q, k, v, **options)[0]
    if not (is_plain_eager(q) and needs_gradient(q) and _needs_no_cast(q, k, v)):
        return _differentiable(q, k, v, **options)[0]
    seed = draw_seed(q, options["dropout_p"])
    return AttentionCall.bind(q, k, v).replace(seed=seed, **options).with_gradient()[0]


def _needs_no_cast(q: Tensor, k: Tensor, v: Tensor) -> bool:
    device = q.device.type
    return not torch.is_autocast_enabled(device) or q.dtype == k.dtype == v.dtype == torch.get_autocast_dtype(device)


def _narrowed(mask: Tensor | None, shown: Tensor) -> Tensor:
    if mask is None:
        return shown
    return mask & shown if mask.dtype == torch.bool else torch.where(shown, mask, -torch.inf)
