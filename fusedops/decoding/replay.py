"""Repeats a step without Dynamo: as one CUDA graph, or on a CPU as direct calls of its compiled code.

Each call of `generate()` takes its first step through Dynamo, whose guards notice whatever has changed in the model.
What that step then ran, and on which memory, is the key to the recording. So a recording is never stale.
"""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fusedops.internals.dispatch import inner_tensors, tree_leaves

MOST_RECORDINGS = 32
KNOWN_LIBRARIES = ("aten", "prims", "fusedops")


@dataclass(frozen=True)
class GraphCall:
    compiled: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_whole: bool  # no Python runs between it and the next
    may_wait: bool  # for the GPU, which a CUDA graph cannot

    def __call__(self) -> None:
        self.compiled(*self.arguments)


_calls: ContextVar[list[GraphCall]] = ContextVar("calls")
_capturing = threading.Lock()  # torch can capture one graph at a time


def watch(module: GraphModule, is_whole: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For `compile_function`. A step's graphs then tell `Repeater` of each call."""
    may_wait = any(map(_may_wait, module.graph.nodes))

    def wrap(compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            _calls.get([]).append(GraphCall(compiled, arguments, is_whole, may_wait))
            return compiled(*arguments)

        return run

    return wrap


def _may_wait(node: torch.fx.Node) -> bool:
    """Before Hopper, and for most types, a grouped product reads its offsets on the host."""
    library = getattr(node.target, "namespace", None) or getattr(node.target, "__module__", "")
    is_foreign = library.startswith("torch._ops.") or hasattr(node.target, "namespace")
    values = [x for x in tree_leaves(node.meta.get("example_value")) if isinstance(x, Tensor | torch.SymInt)]
    return (
        (is_foreign and library.rpartition(".")[2] not in KNOWN_LIBRARIES)
        or "grouped_mm" in str(node.target)
        or has_free_unbacked_symbols(values)
    )


def _places(argument: Any) -> Iterator[Hashable]:
    """Guards have checked a tensor's type and layout, but for the sizes, which are arguments too."""
    if not isinstance(argument, Tensor):
        yield argument if isinstance(argument, int) else id(argument)
    elif inner := inner_tensors(argument):
        for each in inner:
            yield from _places(each)
    else:
        yield argument.data_ptr()


class Recordings:
    """CUDA graphs, of which the least recently used go. They run one at a time, and so share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: OrderedDict[Hashable, torch.cuda.CUDAGraph] = OrderedDict()
        self._stream: torch.cuda.Stream | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def can_hold(self, call: GraphCall) -> bool:
        devices = {each.device for each in call.arguments if isinstance(each, Tensor)}
        return self.device.type == "cuda" and devices == {self.device} and not call.may_wait

    def find(self, key: Hashable) -> Callable[[], None] | None:
        if key not in self._graphs:
            return None
        self._graphs.move_to_end(key)
        return self._graphs[key].replay

    def add(self, key: Hashable, step: Callable[[], None]) -> Callable[[], None]:
        """Records the step, which does not run it."""
        self._graphs[key] = self._capture(step)
        if len(self._graphs) > MOST_RECORDINGS:
            self._graphs.popitem(last=False)
        return self._graphs[key].replay

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would wait for the GPU, and empty the allocator's cache."""
        self._stream = self._stream or torch.cuda.Stream(self.device)
        graph, pool = torch.cuda.CUDAGraph(), next((each.pool() for each in self._graphs.values()), None)
        self._stream.wait_stream(torch.cuda.current_stream())
        with _capturing, torch.cuda.stream(self._stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph


class Repeater:
    """Takes a step that consists of `functions` compiled functions, and that keeps its state in tensors.

    It goes through Dynamo until two steps in a row made the same calls, which shows that Python holds none of it.
    """

    def __init__(self, step: Callable[[], None], functions: int, recordings: Recordings) -> None:
        self._step, self._functions, self._recordings = step, functions, recordings
        self._again: Callable[[], None] | None = None
        self._key: Hashable = None
        self._earlier: list[GraphCall] = []  # held, so that a tensor that each step makes anew gets another address
        self.is_recorded = False

    def __call__(self) -> None:
        if self._again:
            self._again()
            return
        calls: list[GraphCall] = []
        token = _calls.set(calls)
        try:
            self._step()
        finally:
            _calls.reset(token)
        if len(calls) == self._functions and all(call.is_whole for call in calls):
            key = tuple((call.compiled, *(at for each in call.arguments for at in _places(each))) for call in calls)
            self._again = self._recordings.find(key)
            self.is_recorded = self._again is not None
            if key == self._key and not self._again:
                self._again = self._shorten(calls, key)
            self._key, self._earlier = key, calls

    def _shorten(self, calls: list[GraphCall], key: Hashable) -> Callable[[], None]:
        def call_directly() -> None:
            for call in calls:
                call()

        if all(map(self._recordings.can_hold, calls)):
            try:
                replay = self._recordings.add(key, call_directly)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warnings.warn(f"fusedops decodes without a CUDA graph, because of this: {error}", stacklevel=1)
            else:
                self.is_recorded = True
                return replay
        return call_directly
