"""An exported program's graphs, which are ATen already, as copies to rewrite and to put back."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from fusedops.internals.dispatch import OpOverload, tree_leaves
from fusedops.internals.graphs import ASSERT_METADATA
from fusedops.ops.attention.calls import KeptRowsCall
from fusedops.patterns.capture.foreign import effect_of, has_foreign, transforms, writes
from fusedops.patterns.graph.layout import evaluate
from fusedops.patterns.graph.nodes import MODES, aten, calls, first, is_opaque
from fusedops.refusal import require

higher_order = torch.ops.higher_order
FOREIGN_VALUE = "foreign_val"


def _restore_aliasing(node: Node) -> None:
    """A program that was loaded from a file gives each result a storage of its own, which would hide its views."""
    tensors: list[Any] = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
    is_op = isinstance(node.target, OpOverload) and torch.Tag.inplace_view not in node.target.tags
    repeatable = not is_opaque(node) and not node.meta.get("unbacked_bindings")
    if tensors and (is_op or calls(node, operator.getitem)) and repeatable:
        mode = tensors[0].fake_mode
        node.meta["val"] = evaluate(node.target, node.args, node.kwargs, mode=mode, autocast=node.meta["autocast"])


def _close_foreign_parts(graph: Graph) -> None:
    """Marks calls on subclasses and inside torch.func as opaque, as the retrace does, and sets their values aside."""
    for region in transforms(graph):
        for node in region:
            node.meta |= {"opaque": effect_of(region), "transformed": True}
    for node in [node for node in graph.nodes if has_foreign(node.meta.get("val"))]:
        node.meta[FOREIGN_VALUE] = node.meta.pop("val")
        for each in (node, *node.users):
            if each.op == "call_function" and "opaque" not in each.meta:
                require(not writes(each), "it writes a sparse tensor or a tensor subclass in place", at=each)
                each.meta["opaque"] = "views"


class Exported:
    is_broken_off = trains = False
    checkpoints = ()

    def __init__(self, program: ExportedProgram) -> None:
        require(program.graph_signature.backward_signature is None, "it holds a backward pass")
        kept_calls = any(entry.fqn and entry.signature for entry in program.module_call_graph)
        require(
            not kept_calls, "it pins the calls of some submodules", "export it without preserve_module_call_signature"
        )
        self.program = program
        self.originals: list[GraphModule] = []
        self.modules: list[GraphModule] = []
        self._copy(program.graph_module, {}, [])
        self._spell_out_scalars()

    def _copy(self, original: Any, autocast: dict[str, torch.dtype], operands: Sequence[Any]) -> None:
        """Also copies the bodies of the module's no_grad and autocast blocks."""
        graph = copy.deepcopy(original.graph)
        for node, source in zip(graph.nodes, original.graph.nodes, strict=True):
            node.name, node.target = source.name, source.target  # a copy renames `input`, which the signature names
        for node, operand in zip(graph.find_nodes(op="placeholder"), operands, strict=False):
            node.meta["val"] = (
                operand.meta.get("val", operand.meta.get(FOREIGN_VALUE)) if isinstance(operand, Node) else operand
            )
        self.originals.append(original)
        self.modules.append(GraphModule(original, graph))

        _close_foreign_parts(graph)
        for node in list(graph.nodes):
            node.meta |= {"autocast": autocast, "grad_enabled": False}
            _restore_aliasing(node)
            if node.target is higher_order.wrap_with_set_grad_enabled:
                _, body, *inputs = node.args
                self._copy(original.get_submodule(body.target), autocast, inputs)
            elif node.target is higher_order.wrap_with_autocast:
                device, dtype, enabled, _, body, *inputs = node.args
                inner = {kind: each for kind, each in autocast.items() if kind != device}
                inner |= {device: dtype or torch.get_autocast_dtype(device)} if enabled else {}
                self._copy(original.get_submodule(body.target), inner, inputs)
            elif calls(node, ASSERT_METADATA) and first(node).op != "placeholder":
                graph.erase_node(node)  # it checks what tracing saw, and would count as one more reader

    def put_back(self) -> None:
        for original, module in zip(self.originals, self.modules, strict=True):
            for node in module.graph.nodes:
                for key in (*MODES, "written", "opaque", "transformed", "mutation_region_id"):
                    node.meta.pop(key, None)
                if FOREIGN_VALUE in node.meta:
                    node.meta["val"] = node.meta.pop(FOREIGN_VALUE)
            original.graph = module.graph
        for node in self.program.graph.find_nodes(op="call_function", target=KeptRowsCall.overload):
            count = node.meta["val"][0].shape[0].node  # a size with no range here would be saved, and fail to load
            self.program.range_constraints[count.expr] = count.shape_env.var_to_range[count.expr]
        outputs = first(self.program.graph.output_node())
        for spec, node in zip(self.program.graph_signature.output_specs, outputs, strict=True):
            if isinstance(node, Node):
                spec.arg.name = node.name

    def _spell_out_scalars(self) -> None:
        """Export lifts `torch.tensor(0.0)` to an input, which would hide from the patterns what a mask fills with."""
        specs = self.program.graph_signature.input_specs
        for spec, node in zip(specs, self.modules[0].graph.find_nodes(op="placeholder"), strict=True):
            constant: Any = self.program.constants[spec.target] if spec.kind == InputKind.CONSTANT_TENSOR else None
            for user in list(node.users):
                if calls(user, aten.lift_fresh_copy) and type(constant) is torch.Tensor and constant.dim() == 0:
                    user.target, user.args = aten.full.default, ([], constant.item())
                    user.kwargs = {"dtype": constant.dtype, "device": constant.device}
