"""LayerNorm and RMSNorm, built in or written out, with the add before them and the gain, bias and casts after."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from fusedops.ops.library import TYPE_NUMBERS
from fusedops.ops.norm.calls import AddNormCall, NormCall
from fusedops.patterns.graph.edit import Edit, card_of, dying_with
from fusedops.patterns.graph.nodes import (
    FLOATS,
    after_casts,
    arguments,
    aten,
    before_casts,
    before_widening,
    calls,
    first,
    is_channel_vector,
    is_last_axis,
    is_plain,
    is_tensor,
    number,
    operands,
    value,
)
from fusedops.patterns.norm.neighbours import Affine, terms_of
from fusedops.refusal import NoMatch, expect, require


@dataclass
class Norm:
    x: Node
    y: Node
    eps: float | None
    centered: bool
    weight: Node | None = None
    bias: Node | None = None


def fuse_builtin(edit: Edit, node: Node) -> None:
    """layer_norm(x, [width], weight, bias, eps) or rms_norm(x, [width], weight, eps)"""
    named = arguments(node)
    require(len(named["normalized_shape"]) == 1, "it normalises over several axes")
    eps = torch.finfo(torch.float32).eps if named["eps"] is None else number(named["eps"])  # for 16-bit types too
    _fuse(edit, Norm(named["input"], node, eps, calls(node, aten.layer_norm), named["weight"], named.get("bias")))


def fuse_written_out(edit: Edit, root: Node) -> None:
    """x * rsqrt(mean(x^2) + eps) or x / sqrt(mean(x^2) + eps), where x may be z - mean(z)"""
    power = number(root.args[1]) if calls(root, aten.pow) else 0.5 if calls(root, aten.sqrt) else -0.5
    expect(power in (0.5, -0.5) and is_tensor(first(root)))
    spread, eps = first(root), 0.0
    for term, other in operands(spread, aten.add):
        if calls(term, aten.mean, aten.var) and (constant := number(other)) is not None:
            spread, eps = term, constant
    expect(calls(spread, aten.mean, aten.var))
    measured = before_widening(first(spread)) if calls(spread, aten.var) else _squared(first(spread))
    y, scaled = _scaling(after_casts(root), divides=power == 0.5)

    weight = None
    for gain, other in operands(scaled, aten.mul) if scaled is not measured else ():  # x may be a product itself
        if is_channel_vector(gain, y) and is_tensor(other) and not is_channel_vector(other, y):
            weight, scaled = gain, before_widening(other)
    uncentered = _uncentered(scaled)
    if calls(spread, aten.var):
        expect(uncentered is measured or (uncentered is not None and scaled is measured))
        named = arguments(spread)
        require(named.get("unbiased") is False or named.get("correction") == 0, "its variance is the unbiased one")
    else:
        expect(scaled is measured or (uncentered is not None and uncentered is _uncentered(measured)))
    require(_reduces_channels(spread), "it does not normalise over the last axis alone")
    _fuse(edit, Norm(uncentered or scaled, y, eps, uncentered is not None, weight))


def _squared(node: Node) -> Node:
    node = before_casts(node)
    if calls(node, aten.square) or (calls(node, aten.pow) and is_tensor(first(node)) and number(node.args[1]) == 2):
        return before_widening(first(node))
    expect(calls(node, aten.mul) and node.args[0] is node.args[1])
    return before_widening(first(node))


def _scaling(factor: Node, divides: bool) -> tuple[Node, Node]:
    """The product or quotient that applies the factor, and the tensor that it scales."""
    for user in factor.users:
        for scaled, other in operands(user, aten.div if divides else aten.mul):
            if other is factor and is_tensor(scaled) and not (divides and first(user) is factor):
                return user, before_widening(scaled)
    raise NoMatch


def _reduces_channels(reduction: Node) -> bool:
    named = arguments(reduction)
    return is_last_axis(named.get("dim"), first(reduction)) and named["keepdim"] and value(reduction).dtype in FLOATS


def _uncentered(node: Node) -> Node | None:
    """z, if this is z - mean(z)."""
    if not calls(node, aten.sub) or not is_plain(node) or not calls(mean := node.args[1], aten.mean):
        return None
    z = before_widening(first(node))
    return z if before_widening(first(mean)) is z and _reduces_channels(mean) else None


def _fuse(edit: Edit, norm: Norm) -> None:
    """y = norm(total := dropout(x) + residual) * weight + bias  ->  y, total = _add_norm(x, residual, weight, bias)"""
    require(norm.eps is not None and 0 <= norm.eps < math.inf, "its epsilon is not a constant from 0 up")
    x, affine = before_widening(norm.x), Affine.after(after_casts(norm.y), norm.weight, norm.bias)
    card_of(x)
    expect(value(x).dim() >= 1)
    y = affine.y

    edit.start(y)
    dtype = TYPE_NUMBERS.index(value(y).dtype)
    call = NormCall(x=x, eps=expect(norm.eps), centered=norm.centered, dtype=dtype, **affine.arguments(edit))
    readers = x.users.keys() - dying_with([y], x, *affine.operands())
    terms = {} if any(reader < y for reader in readers) else terms_of(x)
    call = call.replace(**terms)
    if terms and readers:
        both = call.to(AddNormCall).emit(edit)
        edit.replace({y: edit.item(both, 0), x: edit.item(both, 1)})
    else:
        edit.replace({y: call.emit(edit)})


PATTERNS = {
    aten.layer_norm.default: fuse_builtin,
    aten.rms_norm.default: fuse_builtin,
    aten.rsqrt.default: fuse_written_out,
    aten.sqrt.default: fuse_written_out,
    aten.pow.Tensor_Scalar: fuse_written_out,
}
