"""What a norm takes in: the gated add before it, and the gain, bias and modulation (adaLN) after it."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    CASTS,
    FLOATS,
    after_casts,
    arguments,
    aten,
    before_widening,
    calls,
    dropout_rate,
    first,
    hint,
    is_cast,
    is_channel_vector,
    is_ours,
    is_plain,
    is_tensor,
    operands,
    same,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.graph.per_row import PIECES, REGROUPINGS
from fusedops.patterns.graph.writes import has_dropout

STORED = (aten.linear, aten.addmm, aten.mm, aten.matmul, aten.embedding)  # Inductor fuses these into no reader


@dataclass
class Affine:
    """y = (normalised * weight + bias) * scale + shift. The last two may differ by sample or by token."""

    y: Node
    weight: Node | None
    bias: Node | None
    scale: Node | None = None
    shift: Node | None = None

    @staticmethod
    def after(y: Node, weight: Node | None, bias: Node | None) -> "Affine":
        own = Affine(y, weight, bias)
        if weight is None and bias is None:
            own.weight = own._take(aten.mul, is_channel_vector)
        if bias is None:
            own.bias = own._take(aten.add, is_channel_vector)
        # Beside a gain or a bias the modulation is first folded into those, so it has to be small.
        fits = _modulates if own.weight is None and own.bias is None else _is_shared
        own.scale = own._take(aten.mul, fits)
        if own.scale is not None or (own.weight is not None and own.bias is None):
            own.shift = own._take(aten.add, fits)
        return own

    def _take(self, op: Any, fits: Any) -> Node | None:
        """The other operand of `y op operand`, if that is all that y is used for."""
        user = sole_user(self.y)
        for own, operand in operands(user, op):
            if user and own is self.y and operand is not own and fits(operand, own):
                self.y = after_casts(user)
                return operand
        return None

    def operands(self) -> tuple[Node | None, ...]:
        return self.weight, self.bias, self.scale, self.shift

    def arguments(self, edit: Edit) -> dict[str, Any]:
        weight, bias, scale, shift = (each and before_widening(each) for each in self.operands())
        if scale is not None and (weight or bias):
            return self._folded(edit)
        gain, offset = _without_offset(scale or weight)
        named = {"weight": edit.vector(gain)} if scale is None else {"scale": gain}
        if shift is not None and is_channel_vector(shift, self.y):
            bias, shift = shift, None
        return named | {"bias": edit.vector(bias), "shift": shift, "weight_offset": offset}

    def _folded(self, edit: Edit) -> dict[str, Any]:
        weight, bias, scale, shift = (edit.cast(each, torch.float32) for each in self.operands())
        if bias is not None:
            bias = edit.emit(aten.mul.Tensor, bias, scale)
            shift = bias if shift is None else edit.emit(aten.add.Tensor, bias, shift)
        return {"scale": scale if weight is None else edit.emit(aten.mul.Tensor, weight, scale), "shift": shift}


def terms_of(total: Node) -> dict[str, Any]:
    """The arguments for `total = dropout(x) + residual` or `x * gate + residual`. Empty for any other node."""
    is_rounded = calls(total, *CASTS) and is_cast(total) and sole_user(first(total)) is total
    add = first(total) if is_rounded else total
    if not calls(add, aten.add) or not is_plain(add) or not all(_is_like(term, add) for term in add.args):
        return {}
    for term, residual in operands(add, aten.add) if len(add.all_input_nodes) == 2 else ():
        if sole_user(term) is not add:
            continue
        if calls(term, aten.dropout) and has_dropout(term) and not is_rounded:
            return {"x": first(term), "residual": residual, "dropout_p": dropout_rate(arguments(term)["p"])}
        for x, gate in operands(term, aten.mul):
            if _is_like(x, add) and _gates(gate, x) and (both := _summing_to(total, x, residual)):
                return both | {"gate": before_widening(gate)}
    return _summing_to(total, *add.args) if is_rounded else {"x": add.args[0], "residual": add.args[1]}


def _summing_to(total: Node, *terms: Any) -> dict[str, Any]:
    """Our sum has the wider of its terms' types."""
    for x, residual in (map(before_widening, terms), terms):
        if torch.promote_types(value(x).dtype, value(residual).dtype) == value(total).dtype:
            return {"x": x, "residual": residual}
    return {}


def _is_like(term: Any, total: Node) -> bool:
    return is_tensor(term) and value(term).dtype in FLOATS and same_shape(value(term).shape, value(total).shape)


def _has_channels(operand: Any, of: Node) -> bool:
    """And it broadcasts over the rest."""
    if not is_tensor(operand) or value(operand).dtype not in FLOATS or not 1 <= value(operand).dim() <= value(of).dim():
        return False
    (last, whole), *rows = zip(reversed(value(operand).shape), reversed(value(of).shape), strict=False)
    return same(last, whole) and all(same(own, size) or same(own, 1) for own, size in rows)


def _is_shared(operand: Any, of: Node) -> bool:
    """Several rows read each of its rows."""
    return is_tensor(operand) and hint(value(operand).numel()) < hint(value(of).numel()) and _has_channels(operand, of)


def _modulates(operand: Any, of: Node) -> bool:
    """One with a row for each token is taken only if it lies in memory anyway."""
    if not is_tensor(operand):
        return False
    return _is_shared(operand, of) or (_is_stored(_without_offset(operand)[0]) and _has_channels(operand, of))


def _gates(gate: Any, x: Node) -> bool:
    return (
        is_channel_vector(gate, x) or _is_shared(gate, x) or (_is_stored(gate) and _is_stored(x) and _is_like(gate, x))
    )


def _is_stored(node: Any) -> bool:
    while calls(node, operator.getitem, *PIECES, *REGROUPINGS) or (
        is_tensor(node) and before_widening(node) is not node
    ):
        node = first(node)
    return isinstance(node, Node) and (node.op == "placeholder" or is_ours(node) or calls(node, *STORED))


def _without_offset(gain: Node | None) -> tuple[Node | None, float]:
    """A gain that is stored as its distance from a constant, and that constant."""
    for stored, other in operands(gain and before_widening(gain), aten.add):
        if is_tensor(stored) and value(stored).dtype in FLOATS and isinstance(other, int | float):
            return before_widening(stored), float(other)
    return gain, 0.0
