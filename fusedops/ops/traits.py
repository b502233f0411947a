"""What a declaration can say about its op, besides its arguments and its fake."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch


class Lowering(Enum):
    """How Inductor calls the op."""

    # Its default. It computes an input afresh for each call, with the strides that tracing saw.
    EXACT_STRIDES = auto()
    # An input that several calls read, such as a rotary table, is computed once.
    ANY_STRIDES = auto()
    # As ANY_STRIDES, and the results are always fresh and dense. That saves a check of each on every call.
    DENSE_RESULTS = auto()
    # A result's size depends on the data. Inductor would record a CUDA graph for every size, and hold on to them all.
    NO_CUDA_GRAPH = auto()


@dataclass(frozen=True)
class PerToken:
    """The op works along the last axis alone, so it can run on packed rows. An argument not named here forbids that."""

    rows: tuple[str, ...]  # these have a row for each token
    shared: tuple[str, ...]  # these serve every row alike


@dataclass(frozen=True)
class Way:
    """One way to split an op over devices. The first operand's placement decides whether it is taken.

    Axes count from the last. An operand that is not named, or that broadcasts along its axis, is replicated.
    """

    axes: Mapping[str, int]
    result_axis: int


ROW_AXES = (-2, -3, -4)


def along(names: tuple[str, ...], *axes: int) -> tuple[Way, ...]:
    """A way for each axis, which splits these operands and the results alike."""
    return tuple(Way(dict.fromkeys(names, axis), axis) for axis in axes)


@dataclass(frozen=True)
class Autocast:
    run: Callable[[Any, str], Any]  # in place of the call, given its device's type, with autocast then off
    like: str = ""  # if set, only on the devices where autocast changes this op of ATen's


def lower_precision(keep: Container[str] = ()) -> Autocast:
    """Casts the floating-point tensors that are not in `keep` to autocast's type, as torch does for its products."""

    def run(call: Any, device: str) -> Any:
        dtype = torch.get_autocast_dtype(device)
        floats = {name: x for name, x in call.tensors().items() if name not in keep and x.is_floating_point()}
        casts = {name: x.to(dtype) for name, x in floats.items() if x.dtype not in (dtype, torch.float64)}
        return call.replace(**casts).run()

    return Autocast(run)
