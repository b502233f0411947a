"""The norm over each head of q and k, taken into the rotary launch that follows it."""

from torch.fx import Node

from fusedops.ops.norm.calls import NormCall
from fusedops.ops.rotary.calls import RotaryCall
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    PERMUTATIONS,
    calls,
    first,
    permutation,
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


def _before_norm(edit: Edit, node: Node) -> tuple[Node, NormCall]:
    """The norm's input with `node`'s order of axes, and the norm."""
    expect(sole_user(node))
    if calls(node, NormCall.op):
        return first(node), NormCall.of(node)
    expect(calls(node, *PERMUTATIONS) and permutation(node)[-1] == value(node).dim() - 1)
    x, norm = _before_norm(edit, first(node))
    return edit.emit_on(node, x), norm
