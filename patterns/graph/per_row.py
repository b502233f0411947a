"""Along which axes an op mixes nothing. Axes count from the last, as broadcasting aligns them."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.internals.dispatch import tree_leaves
from fusedops.internals.graphs import SCALED_MM
from fusedops.ops.call import Call
from fusedops.patterns.graph.nodes import (
    CASTS,
    PERMUTATIONS,
    RESHAPES,
    SPLITS,
    arguments,
    aten,
    calls,
    first,
    is_ours,
    is_tensor,
    packet,
    permutation,
    value,
)
from fusedops.patterns.graph.writes import is_pure

REGROUPINGS = (*RESHAPES, aten.squeeze, aten.unsqueeze)
UNTAGGED_POINTWISE = (
    *CASTS,
    *(aten.clone, aten.contiguous, aten.detach, aten.alias, aten.dropout, aten.masked_fill, aten.where, aten.expand),
    *(aten.gelu, aten.silu, aten.mish, aten.softplus, aten.leaky_relu, aten.hardtanh, aten.rsub, aten.zeros_like),
    *(aten.__and__, aten.__or__, aten.ones_like, aten.full_like, operator.getitem),
)
# ATen's ops that work along the last axis, and their arguments that have rows. Ours declare it, as `per_token`.
ROW_WISE = {
    aten.linear: ("input",),
    aten.addmm: ("self", "mat1"),
    aten.mm: ("self",),
    aten.matmul: ("self",),
    SCALED_MM: ("self", "scale_a"),
    aten.layer_norm: ("input",),
    aten.rms_norm: ("input",),
}
PIECES = (aten.slice, aten.narrow, aten.select, *SPLITS)
# Ops that touch only the axes in their `dim` argument, and may add or drop those.
ALONG_DIM = (
    *PIECES,
    *(aten.cat, aten.stack, aten.repeat_interleave, aten.glu, aten.softmax, aten.log_softmax, aten.cumsum),
    *(aten.mean, aten.sum, aten.var, aten.amax, aten.amin, aten.argmax, aten.linalg_vector_norm),
    *(aten.topk, aten.gather, aten.scatter),
)


def shape_of(node: Node) -> tuple[Any, ...]:
    """The node's shape, or with several results the first one's."""
    return tuple(next(leaf for leaf in tree_leaves(node.meta["val"]) if isinstance(leaf, Tensor)).shape)


def has_tensors(node: Node) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(node.meta.get("val")))


def is_equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def is_one(size: Any) -> bool:
    return is_equal(size, 1)


def inputs_behind(node: Node) -> set[Node]:
    """The graph's tensor inputs whose values the node depends on."""
    pending, seen = [node], {node}
    while pending:
        fresh = {operand for operand in pending.pop().all_input_nodes if has_tensors(operand)} - seen
        pending += fresh
        seen |= fresh
    return {each for each in seen if each.op in ("placeholder", "get_attr")}


def is_empty(node: Node) -> bool:
    return is_equal(math.prod(shape_of(node)), 0)


def sole_piece(node: Node) -> Node | None:
    """The one tensor of a `cat` whose others are empty, as on a cache's first step."""
    pieces = [piece for piece in first(node) if not is_empty(piece)] if calls(node, aten.cat) else []
    return pieces[0] if len(pieces) == 1 else None


def links(node: Node) -> dict[Node, dict[int, int]] | None:
    """For each operand with rows, maps the result's axes to its own, for the axes along which nothing is mixed."""
    if not is_pure(node) or not has_tensors(node) or node.meta.get("unbacked_bindings"):
        return None
    if calls(node, *CASTS) and value(node).device != value(first(node)).device:
        return None
    rank = len(shape_of(node))
    alike = {axis: axis for axis in range(-rank, 0)}
    operands = [operand for operand in node.all_input_nodes if has_tensors(operand)]
    if piece := sole_piece(node):
        return {piece: alike}
    if calls(node, *UNTAGGED_POINTWISE) or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return dict.fromkeys(operands, alike)
    if calls(node, *PERMUTATIONS):
        return {first(node): {axis - rank: source - rank for axis, source in enumerate(permutation(node))}}
    if calls(node, aten.embedding) and not arguments(node)["scale_grad_by_freq"]:  # which counts the padded tokens too
        return {arguments(node)["indices"]: {axis: axis + 1 for axis in range(-rank, -1)}}
    if names := row_arguments(node):
        return _row_links(node, rank, names)
    return _dim_links(node, rank, operands) if calls(node, *ALONG_DIM) else None


def row_arguments(node: Node) -> tuple[str, ...]:
    """Empty unless the op works along the last axis, and we know that of every argument that is set."""
    if not is_ours(node):
        return ROW_WISE.get(packet(node), ())
    call = Call.of(node)
    rule = call.per_token
    return rule.rows if rule and call.has_only(*rule.rows, *rule.shared) else ()


def _row_links(node: Node, rank: int, names: tuple[str, ...]) -> dict[Node, dict[int, int]] | None:
    named = arguments(node)
    rows = [named.pop(name) for name in names]
    shared = [operand for operand in named.values() if is_tensor(operand)]
    weighs = calls(node, aten.linear, aten.matmul)
    plain = not weighs or [len(shape_of(operand)) for operand in shared] in ([2], [2, 1], [2, 0])
    if any(operand in rows for operand in shared) or not plain:
        return None
    width = len(named.get("normalized_shape", [0]))
    return {operand: {axis: axis for axis in range(-rank, -width)} for operand in rows if operand is not None}


def _dim_links(node: Node, rank: int, operands: list[Node]) -> dict[Node, dict[int, int]] | None:
    dims, before = arguments(node).get("dim"), len(shape_of(operands[0]))
    dims = [dims] if isinstance(dims, int) else dims
    joins = calls(node, aten.cat, aten.stack, aten.gather, aten.scatter)
    if not dims or (len(operands) > 1 and not joins) or any(len(shape_of(x)) != before for x in operands) or not before:
        return None
    touched = {dim % max(rank, before) for dim in dims}
    after, kept = (
        [axis - n for axis in range(n) if n < max(rank, before) or axis not in touched] for n in (rank, before)
    )
    if not all(is_equal(shape_of(x)[axis], shape_of(operands[0])[axis]) for x in operands for axis in kept):
        return None  # an index may be shorter than the tensor that it reads
    return {operand: dict(zip(after, kept, strict=True)) for operand in operands}
