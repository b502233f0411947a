"""Linears whose weight is a tensor subclass around 8-bit numbers, as torchao makes them.

The subclass's own code is traced on the plain tensors that it holds, so the patterns see what it computes.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fusedops.internals.dispatch import is_any_autocast_on
from fusedops.ops.sharding import has_shards
from fusedops.patterns.capture.foreign import has_foreign
from fusedops.patterns.capture.shards import example
from fusedops.patterns.graph.nodes import BYTES, FLOATS, hint

if TYPE_CHECKING:
    from fusedops.patterns.capture.recorder import Recorder

QUANTISED = "quantised"  # in the `meta` of each node that comes from such a linear, opened or not


class OpenedLinears:
    def __init__(self, graph: Graph) -> None:
        """Call this outside any other trace. Layers that are alike share one body."""
        self._bodies: dict[Node, GraphModule] = {}
        traced: dict[str, GraphModule | None] = {}
        for call in filter(has_quantised_weight, graph.find_nodes(op="call_function", target=F.linear)):
            operands = [each and example(each) for each in _operands(call)]
            if not call.kwargs and _operands(call)[1].op == "placeholder" and _can_open(*operands):
                if (key := _description(*operands)) not in traced:
                    traced[key] = _trace(*operands)
                if (body := traced[key]) is not None:
                    self._bodies[call] = body

    def __contains__(self, call: Node) -> bool:
        return call in self._bodies

    def take_apart(self, recorder: "Recorder", source: Node) -> None:
        """A weight's tensors are read at the graph's start, like any other layer's."""
        if any(call in self and _operands(call)[1] is source for call in source.users):
            for name, part in _parts(example(source)).items():
                recorder.track(part, recorder.tracer.graph.call_function(getattr, (recorder.copy_of(source), name)))

    def record(self, recorder: "Recorder", call: Node) -> Any:
        x, weight, bias = _operands(call)
        return self._bodies[call](recorder.env[x], bias and recorder.env[bias], *_parts(example(weight)).values())


def has_quantised_weight(call: Node) -> bool:
    if call.target is not F.linear or len(call.args) < 2 or not has_foreign(weight := example(_operands(call)[1])):
        return False
    return any(part.dtype not in (*FLOATS, torch.float64) for part in _parts(weight).values())


def _operands(call: Node) -> tuple[Any, Any, Any]:
    x, weight, bias, *_ = *call.args, None
    return x, weight, bias


def _parts(weight: Any) -> dict[str, Tensor]:
    names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else []
    return {name: part for name in names if isinstance(part := getattr(weight, name), Tensor)}


def _can_open(x: Tensor, weight: Any, bias: Tensor | None) -> bool:
    """Only where there is nothing but the numbers and an entry for each row: any other scheme stays as it is."""
    learns = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias))
    if learns or is_any_autocast_on() or has_foreign((x, bias, _parts(weight))) or has_shards([weight]):
        return False
    large = [part for part in _parts(weight).values() if hint(part.numel()) not in (1, hint(weight.shape[0]))]
    return [(part.dtype in BYTES, part.dim()) for part in large] == [(True, 2)]


def _description(x: Tensor, weight: Any, bias: Tensor | None) -> str:
    names, context = weight.__tensor_flatten__()
    tensors = x, weight, bias, *(getattr(weight, name) for name in names)
    layouts = [each is not None and (each.shape, each.stride(), each.dtype, each.device) for each in tensors]
    return repr((type(weight), names, context, layouts))


def _trace(x: Tensor, weight: Any, bias: Tensor | None) -> GraphModule | None:
    """A function of x, the bias and the weight's parts."""
    names, context = weight.__tensor_flatten__()

    def linear(x: Tensor, bias: Tensor | None, *parts: Tensor) -> Tensor:
        inner = dict(zip(names, parts, strict=True))
        return F.linear(x, type(weight).__tensor_unflatten__(inner, context, weight.shape, weight.stride()), bias)

    with suppress(Exception), torch.no_grad():  # whatever the library's code raises, the call then stays as it is
        body = make_fx(linear)(x, bias, *(getattr(weight, name) for name in names))
        calls = [node for node in body.graph.nodes if node.op not in ("placeholder", "output")]
        if all(node.op == "call_function" and getattr(node.target, "namespace", "aten") == "aten" for node in calls):
            return body
    return None
