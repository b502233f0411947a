"""The norm of q and k, over each head or across them all, in one launch with the rotary that follows it."""

from torch.fx import Node

from fusedops.ops.norm.calls import NormCall
from fusedops.ops.rotary.calls import NormRotaryCall, RotaryCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    PERMUTATIONS,
    RESHAPES,
    aten,
    calls,
    first,
    permutation,
    results_of,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.norm.joins import PLAIN_RMS
from fusedops.refusal import expect


def join_head_norm(edit: Edit, rotary: Node) -> None:
    """_rotary(transpose(_norm(q)), transpose(_norm(k)))  ->  _rotary(transpose(q), transpose(k), gains)"""
    call = RotaryCall.of(rotary)
    call.require_only("q", "k", "cos", "sin", "interleaved", "per_channel", "q_dtype", "k_dtype")
    edit.start(rotary)
    taken: dict[str, Node | None] = {}
    kinds = set()
    for name, node in {"q": call.q, "k": call.k}.items():
        if node is not None:
            x, norm = _before_norm(edit, node)
            norm.require_only(*PLAIN_RMS)
            taken |= {name: x, f"{name}_gain": norm.weight}
            kinds.add((value(x).dtype, value(expect(norm.weight)).dtype, norm.eps, norm.weight_offset))
    expect(len(kinds) == 1)
    joined = call.replace(**taken, eps=norm.eps, gain_offset=norm.weight_offset).emit(edit)
    edit.replace(edit.items_for(rotary, joined))


def join_row_norm(edit: Edit, rotary: Node) -> None:
    """_rotary(heads(_norm(q)), heads(_norm(k)))  ->  heads(_norm_rotary(q)), heads(_norm_rotary(k))"""
    call = RotaryCall.of(rotary)
    call.require_only("q", "k", "cos", "sin", "interleaved", "q_dtype", "k_dtype")
    q, table = value(call.q), value(call.cos)
    expect(call.interleaved and q.dim() == 4 and same_shape([1, q.shape[3]], [table.shape[2], 2 * table.shape[3]]))
    expect(call.k is None or 1 in dict(results_of(rotary)))
    edit.start(rotary)
    cos, sin = (edit.emit_once(aten.select.int, each, 2, 0) for each in (call.cos, call.sin))
    new = {}
    for index, old in results_of(rotary):
        heads = expect((call.q, call.k)[index])
        expect(calls(heads, *RESHAPES) and sole_user(heads) is rotary and call.q is not call.k)
        expect(calls(y := first(heads), NormCall.op) and sole_user(y) is heads)
        norm = NormCall.of(y)
        norm.require_only(*PLAIN_RMS)
        expect(same_shape(value(y).shape[:-1], value(heads).shape[:2]))
        expect(value(norm.x).dtype == value(y).dtype == value(old).dtype)
        joined = NormRotaryCall(
            x=norm.x, weight=norm.weight, eps=norm.eps, weight_offset=norm.weight_offset, cos=cos, sin=sin
        )
        new[old] = edit.emit_on(heads, joined.emit(edit))
    edit.replace(new)


def _before_norm(edit: Edit, node: Node) -> tuple[Node, NormCall]:
    """The norm's input with `node`'s order of axes, and the norm."""
    expect(sole_user(node))
    if calls(node, NormCall.op):
        return first(node), NormCall.of(node)
    expect(calls(node, *PERMUTATIONS) and permutation(node)[-1] == value(node).dim() - 1)
    x, norm = _before_norm(edit, first(node))
    return edit.emit_on(node, x), norm
