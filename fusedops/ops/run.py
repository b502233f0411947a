"""A run, as Inductor's generated code calls it. `patterns/inductor/runs.py` writes that code."""

from typing import Any

import torch
from torch import Tensor

from fusedops.internals.dispatch import is_profiling, without_python
from fusedops.ops.library import native

_hold = without_python(torch.ops.fused_run.hold.default)
_results = without_python(torch.ops.fused_run.results.default)


class Run:
    def __init__(self, *program: Any) -> None:
        self.native = native.Run(*program)
        self._execute = self.native.execute

    def __call__(self, inputs: list[Tensor], sizes: list[int]) -> list[Tensor | None]:
        """Empties `inputs`, so that the run can free each one that the caller has let go of."""
        _hold(inputs)
        inputs.clear()
        self._execute(sizes, is_profiling())
        return _results()
