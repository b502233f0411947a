"""One kernel beside its peers: its error and its time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.result import Result
from benchmarks.timing import Backward, Inputs, input_sets, microseconds
from fusedops.cli.measure import relative_error

Function = Callable[..., Any]


@dataclass
class Case:
    name: str
    shapes: Sequence[tuple[int, ...]]
    ours: Function
    reference: Function  # plain PyTorch, in any type
    peers: dict[str, Function]
    yardsticks: dict[str, Function] = field(default_factory=dict)  # timed beside them, but computing something else
    operations: float = 0  # without them, the case is bound by memory
    scales: dict[int, float] = field(default_factory=dict)  # by input, where it is not 1
    dtype: torch.dtype | None = None
    sample: Callable[[Tensor], Tensor] = lambda x: x  # the part of each input and of the result that is checked
    backward: bool = False  # the last input is then the result's gradient, and the backward alone is timed
    bytes_read: float = 0  # with operations, where the memory's speed is of interest too


def inductor(function: Function) -> Function:
    return torch.compile(function, dynamic=False)


def measure(suite: str, case: Case, device: torch.device) -> Result:
    dtype = case.dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)

    def make() -> Inputs:
        return [(torch.randn(s, device=device) * case.scales.get(i, 1)).to(dtype) for i, s in enumerate(case.shapes)]

    sets, contenders = input_sets(make), case.peers | {"fusedops": case.ours}
    reference = case.reference
    if case.backward:
        reference, contenders = Backward(reference), {name: Backward(each) for name, each in contenders.items()}
    exact = tree_leaves(reference(*(case.sample(x).double() for x in sets[0])))
    results = {name: tree_leaves(function(*sets[0])) for name, function in contenders.items()}
    errors = {name: sum(map(relative_error, map(case.sample, each), exact)) for name, each in results.items()}

    if case.operations:
        times = microseconds(contenders | case.yardsticks, sets)
        rates = {"TFLOP/s": case.operations / times["fusedops"] / 1e6}
        rates |= {"TB/s": case.bytes_read / times["fusedops"] / 1e6} if case.bytes_read else {}
    else:
        # The yardstick is one plain copy that reads and writes as many bytes as the op's results hold.
        count = sum(x.numel() for x in results["fusedops"])
        sets = [[*inputs, torch.randn(count, device=device, dtype=dtype)] for inputs in sets]
        timed = {name: partial(_without_last, function) for name, function in contenders.items()}
        times = microseconds(timed | {"copy": lambda *inputs: inputs[-1].clone()}, sets)
        rates = {
            "TB/s": 2 * count * dtype.itemsize / times["fusedops"] / 1e6,
            "of copy": times["copy"] / times["fusedops"],
        }
    of_peers = [errors[name] for name in case.peers] or [
        relative_error(reference(*map(case.sample, sets[0])), exact[0])
    ]
    allowed = 2 * min(of_peers) + torch.finfo(dtype).eps / 2
    return Result(suite, case.name, "us", times, errors, allowed, {"rates": rates})


def _without_last(function: Function, *inputs: Tensor) -> Any:
    return function(*inputs[:-1])
