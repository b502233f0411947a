"""Operands as the library's products take them."""

import math

from torch import Tensor

from fusedops.ops.library import native


def addressable(x: Tensor) -> Tensor:
    """A copy, if the rows lie too far apart for the library's products."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    is_far = isinstance(span, int) and span * x.itemsize >= native.LIBRARY_REACH_BYTES and span > x.numel()
    return x.clone() if is_far else x


def as_matrix(x: Tensor) -> Tensor:
    return addressable(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))
