"""The last steps of the rewrite: dropout gets its seeds, and the ops of a training graph their gradients."""

from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch.fx import Graph, Node

from fusedops.ops.call import DECLARED, Call
from fusedops.ops.gradient import differentiable_call
from fusedops.ops.library import native
from fusedops.ops.loss.gradients import train_cross_entropy
from fusedops.ops.norm.calls import AddNormCall, NormCall
from fusedops.patterns.graph.edit import Edit, Editor
from fusedops.patterns.graph.nodes import aten, first, is_tensor, is_written, value
from fusedops.patterns.graph.writes import has_dropout
from fusedops.patterns.linear.loss import take_log_sums
from fusedops.patterns.norm.joins import copy_result
from fusedops.patterns.training.autocast import cast_together, group_weight_casts

# The Python functions that a training graph may call.
FUNCTIONS: list[Callable[..., object]] = [differentiable_call, cast_together, train_cross_entropy]
# A public op finds its gradient by itself.
PRIVATE_WITH_GRADIENT = {op for op, kind in DECLARED.items() if kind.gradient and kind.op_name.startswith("_")}


def finish(graph: Graph, families: Collection[str]) -> None:
    editor = Editor(graph)
    if editor.trains:
        editor.join((NormCall.op, AddNormCall.op), copy_result)
    if editor.trains and "linear" in families:
        editor.join((aten.cross_entropy_loss,), take_log_sums)
    fused = [node for node in graph.nodes if node.op == "call_function" and node.target in PRIVATE_WITH_GRADIENT]
    with Edit(editor) as edit:
        if editor.trains:
            group_weight_casts(edit, graph)
        _draw_seeds(edit, list(filter(has_dropout, fused)))
        for node in fused if editor.trains else ():
            _protect_saved_tensors(edit, node)
            call = Call.of(node)
            node.target, node.args, node.kwargs = differentiable_call, (call.op_name, *call.arguments()), {}


def _draw_seeds(edit: Edit, dropping: list[Node]) -> None:
    """One draw a device serves them all, which saves a launch for each."""
    by_device: dict[torch.device, list[Node]] = defaultdict(list)
    for node in dropping:
        by_device[value(first(node)).device].append(node)
    for device, nodes in by_device.items():
        edit.move_to(nodes[0])
        seeds = edit.emit(aten.randint.default, native.SEEDS, [len(nodes)], device=device)
        for index, node in enumerate(nodes):
            edit.move_to(node)
            Call.of(node).replace(seed=edit.emit(aten.select.int, seeds, 0, index)).write_to(node)


def _protect_saved_tensors(edit: Edit, node: Node) -> None:
    """Our backward saves other tensors than PyTorch's, so the graph may be free to write them later.

    Inductor removes these copies again, once it has made the graph functional.
    """
    edit.move_to(node)
    for operand in node.all_input_nodes:
        if is_tensor(operand) and is_written(operand):
            node.replace_input_with(operand, edit.emit(aten.clone.default, operand))
    for result in filter(is_written, [node] if is_tensor(node) else list(node.users)):
        readers = list(result.users)
        edit.move_to(result.next)
        copy = edit.emit(aten.clone.default, result)
        copy.meta["written"] = True
        result.append(copy)
        for reader in readers:
            reader.replace_input_with(result, copy)
