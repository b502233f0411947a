"""Rotary position embedding of q and k, in one launch."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from fusedops.ops.registry import TYPE_NUMBERS, fake, library, ops


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """Turns each pair of channels `(a, b)` of q and k into `(a * cos - b * sin, b * cos + a * sin)`.

    Args:
        q: Up to four axes, channels last: `[batch, heads, tokens, dim]`, `[total, heads, dim]` and so on.
        k: The same rank and `dim`. It may have another number of heads.
        cos: One entry for each pair, with q's rank. It broadcasts against q and k. Later channels pass through.
        sin: Shaped like `cos`.
        interleaved: Pair channels `2i` and `2i + 1` (GPT-J) rather than `i` and `i + pairs` (NeoX, Llama).

    Returns:
        The new q and k, in their own type.
    """
    return ops.rotary.default(q, k, cos, sin, interleaved)


def rotary_(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """`rotary` in place, returning q and k. They may be slices of one projection, but must not overlap."""
    ops.rotary_.default(q, k, cos, sin, interleaved)
    return q, k


def rotary_tables(
    positions: Tensor, dim: int, base: float = 10000.0, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """The `cos` and `sin` that rotate the first `dim` channels: pair `i` turns by `position / base ** (2 * i / dim)`.

    Each has shape `positions.shape + (dim // 2,)`, so give `positions` an axis of size 1 for the heads: `[batch, 1,
    tokens]` for `[batch, heads, tokens, dim]`, or `[total, 1]` for packed tokens. The angles are computed in fp64.
    """
    if dim <= 0 or dim % 2:
        raise ValueError(f"rotary_tables: dim is {dim}, but must be even and positive")
    if not base > 0:
        raise ValueError(f"rotary_tables: base is {base}, but must be positive")
    if not dtype.is_floating_point:
        raise ValueError(f"rotary_tables: dtype is {dtype}, but must be a floating-point type")
    frequencies = base ** (torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device) / -dim)
    angles = positions.unsqueeze(-1) * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _empty_result(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Mirrors `result_for` in csrc/ops/rotary.cpp."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports sympy, which takes a second

    if x.dim() == 4 and guard_or_false(x.stride(1) < x.stride(2)):  # the number of packed rows is unknown
        return x.new_empty(x.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
    return x.new_empty(x.shape, dtype=dtype)


@fake("rotary")
def _copying(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _empty_result(q, q.dtype), _empty_result(k, q.dtype)


@fake("_rotary")
def _general(q: Tensor, k: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    q_dtype, k_dtype = (TYPE_NUMBERS[number] for number in rest[4:6])
    return _empty_result(q, q_dtype), q.new_empty(0, dtype=k_dtype) if k is None else _empty_result(k, k_dtype)


@fake("_cache_rotary")
def _caching(q: Tensor, *rest: Any) -> Tensor:
    return _empty_result(q, TYPE_NUMBERS[rest[9]])


@fake("rotary_")
def _in_place(*_: object) -> None:
    return None


def _refuse_gradients(keys: torch._C.DispatchKeySet, *args: Any) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in args[:4]):
        raise RuntimeError("rotary_: an input requires a gradient, which a write in place would lose: use no_grad()")
    with torch._C._AutoDispatchBelowAutograd():
        ops.rotary_.default.redispatch(keys & torch._C._after_autograd_keyset, *args)


def _count_the_write(keys: torch._C.DispatchKeySet, *args: Any) -> None:
    """The kernel writes through raw pointers, so autograd has to be told that saved copies of q and k are stale."""
    torch.autograd.graph.increment_version(args[:2])
    with torch._C._AutoDispatchBelowADInplaceOrView():
        ops.rotary_.default.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args)


def _functionalise(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> None:
    """With dynamic shapes, Inductor can drop the offset of a slice that an op writes. Copying back avoids that."""
    if not any(
        isinstance(size, torch.SymInt) for x in args[:2] for size in (*x.shape, *x.stride(), x.storage_offset())
    ):
        mode.__torch_dispatch__(op, types, args, kwargs)
        return
    with mode:
        for target, result in zip(args[:2], ops.rotary.default(*args, **kwargs), strict=True):
            target.copy_(result)


torch.library.register_torch_dispatch("fusedops::rotary_", FunctionalTensorMode, _functionalise, lib=library)
library.impl("rotary_", _refuse_gradients, "Autograd", with_keyset=True)
library.impl("rotary_", _count_the_write, "ADInplaceOrView", with_keyset=True)
