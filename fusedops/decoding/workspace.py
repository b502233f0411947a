"""The memory and the CUDA graphs that one call of `generate()` leaves for the next."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.decoding.replay import Recordings
from fusedops.internals.frames import maybe_mark_dynamic


class Workspace:
    """Each name has one buffer, as large as its largest use. A size that comes again lies where it lay before."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.recordings = device, Recordings(device)
        self._buffers: dict[str, torch.UntypedStorage] = {}

    @property
    def bytes(self) -> int:
        return sum(buffer.nbytes() for buffer in self._buffers.values())

    def empty(self, name: str, shape: Sequence[int], dtype: torch.dtype, varying: Sequence[int] = ()) -> Tensor:
        """A new size along a `varying` axis needs no compile. The tensor is no view, and has the caller's modes."""
        size = math.prod(shape) * dtype.itemsize
        if name not in self._buffers or self._buffers[name].nbytes() < size:
            self._buffers.pop(name, None)
            self._buffers[name] = torch.UntypedStorage(size, device=self.device)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        tensor = torch.empty(0, dtype=dtype, device=self.device).set_(self._buffers[name], 0, shape, strides)
        for axis in varying:
            maybe_mark_dynamic(tensor, axis)
        return tensor

    def copy(self, name: str, source: Tensor, varying: Sequence[int] = ()) -> Tensor:
        return self.empty(name, source.shape, source.dtype, varying).copy_(source, non_blocking=source.is_cpu)

    def extend(self, name: str, source: Tensor, axis: int, capacity: int, fill: bool = False) -> Tensor:
        """A copy with room along `axis`. That room is filled, since a kernel may multiply it by a weight of 0."""
        shape, used = list(source.shape), source.shape[axis]
        shape[axis] = capacity
        tensor = self.empty(name, shape, source.dtype, varying=(0, axis))
        tensor.narrow(axis, 0, used).copy_(source)
        tensor.narrow(axis, used, capacity - used).fill_(fill)
        return tensor
