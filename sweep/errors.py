"""How far a model's results and gradients lie from eager's."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.cli.measure import relative_error

NOISE = 1e-3  # of the whole gradient's norm. Some parameters, such as a key's bias, have only noise for a gradient.


def tensors_in(result: Any) -> Iterator[Tensor]:
    """Of a model's output, and of the caches in it."""
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from tensors_in(part)
    elif "Cache" in type(result).__name__ or "Layer" in type(result).__name__:
        yield from tensors_in(vars(result))


def _error(actual: Tensor, expected: Tensor) -> float:
    finite = expected.isfinite()
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), finite):
        return float("inf")
    return 0.0 if torch.equal(actual[finite], expected[finite]) else relative_error(actual[finite], expected[finite])


def worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    return max(_error(*pair) for pair in zip(actual, expected, strict=True))


def _places(padding: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """Each way in which a `[batch, length]` mask can lie in a result.

    Other tokens may come before it or after, and each token may have become several.
    """
    batch, length = padding.shape
    if shape[:1] == (batch * length,):
        yield padding.view(-1, *[1] * (len(shape) - 1))
    for axis in range(1, len(shape) if shape[:1] == (batch,) else 0):
        spare = shape[axis] - length
        stretched = [padding.repeat_interleave(shape[axis] // length, 1)] if spare > 0 and spare % length == 0 else []
        for place in pad(padding, (spare, 0)), pad(padding, (0, spare)), *stretched:
            yield place.reshape(batch, *[1] * (axis - 1), -1, *[1] * (len(shape) - axis - 1))


def error_but_for_padding(actual: Tensor, expected: Tensor, masks: list[Tensor]) -> float:
    """A padded token may hold zeros."""
    places = [place for mask in masks for place in _places(mask == 0, actual.shape) if actual.shape == expected.shape]
    references = [expected, *(expected.masked_fill(place & (actual == 0), 0) for place in places)]
    return min(_error(actual, each) for each in references)


def gradient_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The worst parameter's. What eager itself cannot give as a number is left out."""
    pairs = [(a.where(e.isfinite(), 0), e.nan_to_num(0, 0, 0)) for a, e in zip(actual, expected, strict=True)]
    norms = torch.stack([e.norm(dtype=torch.float64) for _, e in pairs])
    distances = torch.stack([(a - e).norm(dtype=torch.float64) for a, e in pairs])
    errors = (distances / (norms + NOISE * norms.norm())).where(distances != 0, 0)
    return float(errors.nan_to_num(float("inf")).max())
