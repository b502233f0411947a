"""What a model keeps for decoding between calls."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusedops.compiler import compile_function
from fusedops.decoding.choice import choose
from fusedops.decoding.replay import watch
from fusedops.decoding.workspace import Workspace
from fusedops.options import Options

MOST_KEPT_BYTES = 4 << 30


class Decoder:
    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options.for_a_feeder()
        self._forwards: dict[Callable[..., None], Callable[..., None]] = {}
        self._idle: dict[torch.device, Workspace] = {}
        self._watch: object = None
        self.choose = self._compile(choose, "choice of a token", Options(families=()), varying=r"L\['rules'\].*\.k$")

    def forward(self, function: Callable[..., None]) -> Callable[..., None]:
        if function not in self._forwards:
            self._forwards[function] = self._compile(function, "decoding step", self._options)
        return self._forwards[function]

    def _compile(self, function: Any, job: str, options: Options, varying: str = "") -> Callable[..., None]:
        return compile_function(function, f"{self._name}'s {job}", options, varying, watch)

    @contextmanager
    def workspace(self, weight: Tensor, device: torch.device) -> Iterator[Workspace]:
        """One that no other call is using. It is kept for the next, until the model's weight moves or goes."""
        idle = self._idle
        workspace = idle.pop(device, None) or Workspace(device)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            try:
                yield workspace
            finally:
                if device.type == "cuda":  # a step may still be running, and the next call may use another stream
                    torch.cuda.current_stream().synchronize()
        if workspace.bytes <= MOST_KEPT_BYTES:
            idle[device] = workspace
            self._watch = weakref.ref(weight.untyped_storage(), lambda _: idle.clear())
