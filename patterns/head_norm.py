"""The norm over each head of q and k, taken into the rotary launch that follows it."""

from torch.fx import Node

from fusedops.ops.registry import ops
from fusedops.patterns.edit import Edit
from fusedops.patterns.nodes import PERMUTATIONS, arguments, calls, first, permutation, results_of, sole_user, value
from fusedops.patterns.norm import is_plain_rms
from fusedops.patterns.refusal import expect


def join_head_norm(edit: Edit, rotary: Node) -> None:
    """_rotary(transpose(_norm(q)), transpose(_norm(k)))  ->  _rotary(transpose(q), transpose(k), gains)"""
    edit.start(rotary)
    named = arguments(rotary)
    inputs, gains, kinds = [], [], set()
    for node in filter(None, (named["q"], named["k"])):
        x, norm = _before_norm(edit, node)
        options = arguments(norm)
        expect(is_plain_rms(norm) and not options["residual"])
        inputs.append(x)
        gains.append(options["weight"])
        kinds.add((value(x).dtype, value(options["weight"]).dtype, options["eps"], options["weight_offset"]))
    expect(len(kinds) == 1)
    absent = [None] * (2 - len(inputs))
    joined = edit.emit(rotary.target, *inputs, *absent, *rotary.args[2:], *gains, *absent, *kinds.pop()[2:])
    edit.replace({old: edit.item(joined, index) for index, old in results_of(rotary)})


def _before_norm(edit: Edit, node: Node) -> tuple[Node, Node]:
    """The norm's input with `node`'s order of axes, and the norm."""
    expect(sole_user(node))
    if calls(node, ops._norm):
        return first(node), node
    expect(calls(node, *PERMUTATIONS) and permutation(node)[-1] == value(node).dim() - 1)
    x, norm = _before_norm(edit, first(node))
    return edit.emit(node.target, x, *node.args[1:], **node.kwargs), norm
