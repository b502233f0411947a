"""Tensor subclasses that hold no data of their own."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self


class Wrapper(Tensor):
    """Every operation that needs its data reaches the subclass's `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def without_data(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> Self:
        with torch.inference_mode(False):  # or its writes would not be counted
            return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def count_writes(tensor: Tensor) -> int:
    """To itself, or through a view."""
    return tensor._version


def refuse_raw_reads(tensor: Wrapper) -> None:
    """An extension that takes its address in C++ then gets an error, and no null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)
