"""Changes to the joint graph of a training step whose loss is fused: the host waits less, and less is saved."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fusedops.internals.inductor import config
from fusedops.ops.library import type_number
from fusedops.ops.linear.training_calls import LinearGradientsCall
from fusedops.ops.loss.calls import ChunkedLossCall, CountTargetsCall
from fusedops.ops.norm.calls import AddNormCall, NormCall
from fusedops.patterns.graph.nodes import RESHAPES, calls, first, is_tensor, results_of, value


def count_targets_first(graph: Graph) -> None:
    """_linear_cross_entropy(x, target)  ->  count = _linear_count_targets(target); ...; the same with count

    The host waits for the count. After the forward's kernels, that would cost it its lead for the backward's.
    """
    counts: dict[tuple[Any, ...], Node] = {}
    for node in [] if config.triton.cudagraphs else _losses(graph):
        call = ChunkedLossCall.of(node)
        if not isinstance(classes := value(call.weight).shape[0], int):
            continue
        arguments = CountTargetsCall(target=call.target, ignore_index=call.ignore_index, classes=classes).arguments()
        if arguments not in counts:
            counts[arguments] = _insert(node, CountTargetsCall.overload, arguments)
            _hoist(counts[arguments], set())
        call.replace(count=counts[arguments]).write_to(node)


def repeat_norms(graph: Graph) -> None:
    """A weight's gradient reads a norm's result. The backward makes it again from the total, which is saved too."""
    repeated: dict[Node, Node] = {}
    for node in graph.find_nodes(op="call_function", target=LinearGradientsCall.overload) if _losses(graph) else ():
        call = LinearGradientsCall.of(node)
        if call.x not in repeated and (again := _norm_again(call.x, node)):
            repeated[call.x] = again
        if call.x in repeated:
            call.replace(x=repeated[call.x]).write_to(node)


def _norm_again(y: Node, reader: Node) -> Node | None:
    if calls(y, *RESHAPES):
        inner = _norm_again(first(y), reader)
        return inner and _insert(reader, y.target, (inner, *y.args[1:]))
    if not calls(y, operator.getitem) or y.args[1] != 0 or not calls(norm := first(y), AddNormCall.op):
        return None
    total = dict(results_of(norm)).get(1)
    if total is None or "recompute" in norm.meta:  # a checkpoint makes it again already
        return None
    dtype = type_number(value(y).dtype)
    call = AddNormCall.of(norm).to(NormCall, x=total, residual=None, gate=None, dtype=dtype, dropout_p=0.0, seed=None)
    return _insert(reader, call.overload, call.arguments())


def _losses(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=ChunkedLossCall.overload)


def _insert(reader: Node, target: Any, args: tuple[Any, ...]) -> Node:
    """The new node is on the reader's side of the partition."""
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(target, args)
    with value(args[0]).fake_mode:  # type: ignore[attr-defined]
        node.meta = {key: reader.meta[key] for key in ("partitioner_tag", "custom") if key in reader.meta}
        node.meta["val"] = target(*map_arg(args, value))
    return node


def _hoist(node: Node, seen: set[Node]) -> None:
    """Moves the node to just after its operands, and first so moves the plain integer ops that make those."""
    seen.add(node)
    for operand in node.all_input_nodes:
        if operand not in seen and _is_integer_work(operand):
            _hoist(operand, seen)
    place = max([*node.all_input_nodes, *node.graph.find_nodes(op="placeholder")[-1:]])
    if place.next is not node:
        place.append(node)


def _is_integer_work(node: Node) -> bool:
    if not is_tensor(node):
        return node.op == "call_function" and isinstance(node.meta.get("val"), torch.SymInt)
    is_aten = getattr(node.target, "namespace", "") == "aten"
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_aten and not is_random and not value(node).is_floating_point()
