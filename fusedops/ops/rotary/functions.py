"""Rotary position embedding of q and k, in one launch."""

import torch
from torch import Tensor

from fusedops.ops.library import ops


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
