"""DTensors in the retrace. The patterns see only plain tensors, so a call that needs no communication is traced on
this rank's parts, and any other is carried over as it is.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from fusedops.internals.dispatch import local_part, no_torch_function
from fusedops.ops.attention.calls import DenseAttentionCall
from fusedops.ops.linear.calls import PublicLinearCall
from fusedops.ops.norm.calls import PublicNorm
from fusedops.ops.sharding import Split, is_sharded
from fusedops.ops.traits import ROW_AXES, along
from fusedops.patterns.capture.foreign import name_of
from fusedops.refusal import require

if TYPE_CHECKING:
    from fusedops.patterns.capture.recorder import Recorder

_ELEMENTWISE = (F.gelu, F.silu, F.relu, torch.relu, torch.sigmoid, torch.tanh, torch.erf, torch.pow)

# For each call, its ways to split, and its positional arguments by the names that those have.
LOCAL_CALLS: dict[Any, Any] = {
    F.linear: (PublicLinearCall.sharding, ("x", "weight", "bias")),
    F.scaled_dot_product_attention: (DenseAttentionCall.sharding, ("q", "k", "v", "mask")),
    F.layer_norm: (PublicNorm.sharding, ("x", "shape", "weight", "bias")),
    F.rms_norm: (PublicNorm.sharding, ("x", "shape", "weight")),
    **dict.fromkeys(
        (*_ELEMENTWISE, operator.mul, operator.add, operator.truediv),
        (along(("x", "other"), -1, *ROW_AXES), ("x", "other")),
    ),
}


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def _placements(x: Any) -> tuple[Any, ...]:
    return tuple(type(p)(p.dim % x.dim()) if type(p).__name__ == "Shard" else p for p in x.placements)


class Shards:
    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder
        self.computed: dict[Node, Tensor] = {}  # the parts of the results that were traced
        self.taken: dict[Any, Tensor] = {}  # and of the others

    def run(self, node: Node) -> Any:
        """For a node that reads or gives a DTensor."""
        result, operand = example(node), next(iter(node.all_input_nodes), node)
        if operand in self.computed and all(placement.is_shard() for placement in example(operand).placements):
            if name_of(node).endswith("to_local"):  # some releases of torch name it `prim to_local`
                return self.computed[operand]
            moves = not is_sharded(result) or _placements(result) != _placements(example(operand))
            if name_of(node).endswith("redistribute") and not moves and result.dtype == example(operand).dtype:
                self.computed[node] = self.computed[operand]
                return result
        if parts := self._parts(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: parts.get(each, self.recorder.env[each]))
            self.computed[node] = self.recorder.call_function(node.target, args, kwargs)
            return result
        return self.recorder.carry_over(node)

    def joined(self, node: Node) -> Node:
        """A traced result as a DTensor again, for a reader that is carried over."""
        whole = example(node)
        mesh, placements = whole.device_mesh, whole.placements

        def from_local(part: Tensor) -> Tensor:
            from torch.distributed.tensor import DTensor

            return DTensor.from_local(part, mesh, placements, run_check=False)

        strides = local_part(whole).stride()
        require(self.computed[node].stride() == strides, "a DTensor's part has other strides than its whole")
        return self._call(from_local, self.recorder.traced(self.computed[node]))

    def _parts(self, node: Node) -> dict[Node, Tensor] | None:
        """This rank's part of each operand, if they are already placed as some way of splitting the call has them."""
        if node.op != "call_function" or node.target not in LOCAL_CALLS or not is_sharded(example(node)):
            return None
        ways, names = LOCAL_CALLS[node.target]
        keywords = {name.removeprefix("attn_"): each for name, each in node.kwargs.items()}
        named = dict(zip(names, node.args, strict=False)) | keywords
        operands = {name: x for name, x in named.items() if isinstance(x, Node) and isinstance(example(x), Tensor)}
        if not all(is_sharded(example(x)) for x in operands.values()):
            return None
        split = Split(ways, {name: example(x) for name, x in operands.items()})
        fits = all(
            example(x).device_mesh == split.mesh and _placements(example(x)) == split.placements(name)
            for name, x in operands.items()
        )
        if not fits or not any(split.ways) or _placements(example(node)) != split.result_placements(example(node)):
            return None
        return {x: self._part(x, split.placements(name, of_gradient=True)) for name, x in operands.items()}

    def _part(self, node: Node, gradient: tuple[Any, ...]) -> Tensor:
        """Sibling linears each wrap their input anew. They get one part, so that the patterns can join them."""
        whole = example(node)
        if node in self.computed and gradient == _placements(whole):
            return self.computed[node]
        source = node.args[0] if name_of(node).endswith("from_local") else node
        key = source, whole.device_mesh, whole.placements, gradient, torch.is_grad_enabled()
        if key not in self.taken:

            def to_local(tensor: Any) -> Tensor:
                return tensor.to_local(grad_placements=gradient)

            with no_torch_function(), torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing():
                self.taken[key] = (
                    local_part(whole).detach().requires_grad_(whole.requires_grad).view_as(local_part(whole))
                )
            self.recorder.track(self.taken[key], self._call(to_local, self.recorder.copy_of(node)))
        return self.taken[key]

    def _call(self, function: Callable[[Any], Tensor], operand: Node) -> Node:
        node = self.recorder.tracer.graph.call_function(function, (operand,))
        node.meta["opaque"] = "views"
        return node
