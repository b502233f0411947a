"""An exported program's graphs, which are ATen already, as copies to rewrite and to put back."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from fusedops.patterns.nodes import aten, calls, first
from fusedops.patterns.refusal import require
from fusedops.patterns.retrace import MODES, require_plain_tensor

higher_order = torch.ops.higher_order


def _with_modes(module: GraphModule, autocast: dict[str, torch.dtype]) -> Iterator[tuple[GraphModule, dict[str, Any]]]:
    """The module, and the bodies of its no_grad and autocast blocks, each with the autocast that it runs under."""
    yield module, autocast
    for node in module.graph.nodes:
        if node.target is higher_order.wrap_with_set_grad_enabled:
            yield from _with_modes(module.get_submodule(node.args[1].target), autocast)
        elif node.target is higher_order.wrap_with_autocast:
            device, dtype, enabled, _, body = node.args[:5]
            inner = {kind: each for kind, each in autocast.items() if kind != device}
            inner |= {device: dtype or torch.get_autocast_dtype(device)} if enabled else {}
            yield from _with_modes(module.get_submodule(body.target), inner)


class Exported:
    is_broken_off = False

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.originals: list[GraphModule] = []
        self.modules: list[GraphModule] = []
        for original, autocast in _with_modes(program.graph_module, {}):
            module = GraphModule(original, copy.deepcopy(original.graph))
            for node in list(module.graph.nodes):
                node.meta |= {"autocast": autocast, "grad_enabled": False}
                for leaf in tree_leaves(node.meta.get("val")):
                    if isinstance(leaf, torch.Tensor):
                        require_plain_tensor(leaf)
                # These check what tracing saw, and each would count as one more reader.
                if calls(node, aten._assert_tensor_metadata) and first(node).op != "placeholder":
                    module.graph.erase_node(node)
            self.originals.append(original)
            self.modules.append(module)
        signature = program.graph_signature
        require(signature.backward_signature is None, "it holds a backward pass")
        self._spell_out_scalars()

    def put_back(self) -> None:
        for original, module in zip(self.originals, self.modules, strict=True):
            for node in module.graph.nodes:
                for key in (*MODES, "written", "mutation_region_id"):
                    node.meta.pop(key, None)
            original.graph = module.graph
        outputs = first(self.program.graph.output_node())
        for spec, node in zip(self.program.graph_signature.output_specs, outputs, strict=True):
            if isinstance(node, Node):
                spec.arg.name = node.name

    def _spell_out_scalars(self) -> None:
        """Export lifts `torch.tensor(0.0)` to an input, which would hide from the patterns what a mask fills with."""
        specs = self.program.graph_signature.input_specs
        for spec, node in zip(specs, self.modules[0].graph.find_nodes(op="placeholder"), strict=True):
            constant: Any = self.program.constants[spec.target] if spec.kind == InputKind.CONSTANT_TENSOR else None  # type: ignore[index]
            for user in list(node.users):
                if calls(user, aten.lift_fresh_copy) and type(constant) is torch.Tensor and constant.dim() == 0:
                    user.target, user.args = aten.full.default, ([], constant.item())
                    user.kwargs = {"dtype": constant.dtype, "device": constant.device}
