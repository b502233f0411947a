"""Removes from an ATen graph what would stand between the parts of a pattern."""

import operator
import sys
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.patterns.graph.filling import fill_by_concatenation
from fusedops.patterns.graph.layout import evaluate, same_layout
from fusedops.patterns.graph.nodes import (
    CASTS,
    FLOATS,
    SPLITS,
    arguments,
    aten,
    calls,
    cuts_gradient,
    first,
    is_cast,
    is_tensor,
    is_written,
    number,
    packet,
    size_nodes,
    value,
)
from fusedops.patterns.graph.writes import Writes, erase_unused, has_dropout, is_pure, possible_aliases, storages
from fusedops.refusal import require

OUT_OF_PLACE = {
    getattr(aten, f"{name}_"): getattr(aten, name)
    for names in (
        ("add", "sub", "mul", "div", "addcmul", "neg", "square", "pow", "sqrt", "rsqrt", "clamp"),
        ("relu", "gelu", "silu", "tanh", "sigmoid", "dropout"),
        ("masked_fill", "tril", "triu", "scatter", "index_put", "index_copy"),
    )
    for name in names
}
RENAMED: dict[Any, Any] = {aten.pow_.Scalar: aten.pow.Tensor_Scalar, aten.pow_.Tensor: aten.pow.Tensor_Tensor}
SHAPED_AS: dict[Any, Any] = {
    getattr(aten, f"{name}_as").default: getattr(aten, name).default for name in ("view", "reshape", "expand")
}


def canonicalise(graph: Graph) -> None:
    _reuse_sizes(graph)
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
        if first(node).op != "placeholder" and not cuts_gradient(node):  # an input's caller would see the effect
            _bypass(node)
    for node in graph.nodes:
        reshapes = torch.Tag.inplace_view in getattr(node.target, "tags", ())
        require(not reshapes, f"it changes a tensor's shape or storage in place, with {node.target}", at=node)
    fill_by_concatenation(graph)
    _undo_private_writes(graph)
    Writes(graph).mark(graph)
    holders = size_nodes(graph)
    for node in list(graph.nodes):
        _name_the_type(node)
        _name_the_shape(node, holders)
        if _changes_nothing(node) and not cuts_gradient(node) and "edge" not in node.meta:
            _bypass(node)
    escaping = set().union(*map(storages, graph.output_node().all_input_nodes), *possible_aliases(graph))
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        if (whole := _cut_up(node)) and not storages(node) & escaping:
            _bypass(node, whole)
    _merge_repeats(graph, escaping)
    erase_unused(graph)


def _bypass(node: Node, source: Node | None = None) -> None:
    node.replace_all_uses_with(source or first(node))
    node.graph.erase_node(node)


def _reuse_sizes(graph: Graph) -> None:
    """A size read off an intermediate result would count as one more reader of it."""
    holders = size_nodes(graph)
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        size = node.meta["val"]
        if isinstance(size, torch.SymInt) and holders[size.node.expr] is not node:
            _bypass(node, holders[size.node.expr])


def _name_the_type(node: Node) -> None:
    """`x.type_as(y)` would count as a reader of y."""
    if node.target in (aten.type_as.default, aten.to.other) and len(node.args) == 2 and is_cast(node):
        node.target, node.args, node.kwargs = aten.to.dtype, (first(node), value(node).dtype), {}


def _name_the_shape(node: Node, holders: dict[Any, Node]) -> None:
    """`x.view_as(y)` would count as a reader of y."""
    if node.target in SHAPED_AS and not node.kwargs:
        sizes = [size if isinstance(size, int) else holders.get(size.node.expr, node) for size in value(node).shape]
        if all(isinstance(size, int) or size < node for size in sizes):
            node.target, node.args = SHAPED_AS[node.target], (first(node), sizes)


def _cut_up(cat: Node) -> Node | None:
    """The tensor whose slices this concatenation puts together again."""
    pieces, axis = first(cat), arguments(cat)["dim"]
    if not all(calls(piece, aten.slice) and first(piece) is first(pieces[0]) for piece in pieces):
        return None
    whole = first(pieces[0])
    steps = [cat, *pieces]
    if is_written(whole, *steps) or any(map(cuts_gradient, steps)) or value(whole).dtype != value(cat).dtype:
        return None
    facts, start = [a == b for a, b in zip(value(whole).shape, value(cat).shape, strict=True)], 0
    for piece in pieces:
        named = arguments(piece)
        facts += [named["step"] == 1, (named["dim"] - axis) % value(cat).dim() == 0]
        facts.append(value(piece).storage_offset() == value(whole).storage_offset() + start * value(whole).stride(axis))
        start += value(piece).shape[axis]
    return whole if all(map(statically_known_true, facts)) and same_layout(value(whole), value(cat)) else None


def _merge_repeats(graph: Graph, escaping: set[Any]) -> None:
    """Work that is done twice is done once, so that patterns can tell by identity that two tensors are the same."""
    earlier: dict[Any, Node] = {}
    for node in list(graph.nodes):
        written = is_written(node, *node.all_input_nodes)
        if (
            (is_tensor(node) or calls(node, *SPLITS))
            and is_pure(node)
            and not has_dropout(node)
            and not written
            and not storages(node) & escaping
        ):
            key = node.target, repr((node.args, node.kwargs, node.meta["autocast"], node.meta["grad_enabled"]))
            if earlier.setdefault(key, node) is not node and not node.meta.get("unbacked_bindings"):
                _bypass(node, earlier[key])


def _undo_private_writes(graph: Graph) -> None:
    """`x.add_(y)` becomes `x + y` where nothing can see the difference."""
    sharing, hidden = defaultdict(list), set().union(*possible_aliases(graph))
    for node in graph.nodes:
        for storage in storages(node):
            sharing[storage].append(node)

    for node in graph.nodes:
        if not calls(node, *OUT_OF_PLACE) or storages(node) & hidden or cuts_gradient(node):
            continue
        earlier = [alias for storage in storages(node) for alias in sharing[storage] if alias < node]
        if any(alias.op != "call_function" or any(user > node for user in alias.users) for alias in earlier):
            continue
        target = RENAMED.get(node.target) or getattr(OUT_OF_PLACE[packet(node)], str(node.target).rpartition(".")[2])
        result = evaluate(target, node.args, node.kwargs)
        if not same_layout(result, value(node)):
            continue
        if result.dtype == value(node).dtype:
            node.target = target
        elif result.dtype in FLOATS and value(node).dtype in FLOATS:  # a wider operand, and then a rounding
            with graph.inserting_before(node):
                wide = graph.call_function(target, node.args, node.kwargs)
            wide.meta = node.meta | {"val": result}
            node.target, node.args, node.kwargs = aten.to.dtype, (wide, value(node).dtype), {}


def _changes_nothing(node: Node) -> bool:
    if calls(node, aten.dropout):
        named = arguments(node)
        written = is_written(node, first(node))
        return not written and (not named["train"] or number(named["p"]) == 0)
    if calls(node, aten.slice):
        named = arguments(node)
        to_the_end = named["start"] in (None, 0) and named["end"] in (None, sys.maxsize)
        sizes = (value(each).shape[named["dim"]] for each in (node, first(node)))
        return named["step"] == 1 and (to_the_end or statically_known_true(operator.eq(*sizes)))
    if not calls(node, *CASTS, aten.alias, aten.contiguous) or not is_tensor(first(node)):
        return False
    return storages(node) == storages(first(node)) and value(node).dtype == value(first(node)).dtype
