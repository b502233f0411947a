"""Linear + bias + activation, plain or gated."""

import operator
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fusedops.ops.library import native
from fusedops.ops.linear.calls import LinearCall, MatmulCall
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.guards import tentative_guards
from fusedops.patterns.graph.nodes import (
    RESHAPES,
    after_casts,
    arguments,
    aten,
    before_casts,
    calls,
    channel_range,
    first,
    is_channel_vector,
    is_tensor,
    number,
    operands,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.linear.activations import activation_of
from fusedops.refusal import NoMatch, Refusal, expect, require

PRODUCTS = (aten.linear, aten.addmm, aten.mm, aten.matmul)
SHARED = Refusal("the value before the activation is read elsewhere too")


@dataclass(frozen=True)
class Projection:
    """`x @ weight.T + bias`, then some reshapes, then perhaps a range of the outputs."""

    product: Node
    x: Node
    weight: Node
    transposed: bool  # the weight is [inputs, outputs]
    bias: Node | None
    reshapes: tuple[Node, ...] = ()
    outputs: range | None = None


def fuse_linear(edit: Edit, product: Node) -> None:
    """activation(linear(x, weight, bias)) [* linear(x, up_weight, up_bias)]  ->  _linear(...)"""
    inner, name, y = _activated(product)
    if inner is product and _is_general_addmm(product):
        return _fuse_addmm(edit, product, name, after_casts(y))
    gate, up = projection_of(inner), None
    user = sole_user(after_casts(y))
    for own, other in operands(user, aten.mul):
        if user and own is after_casts(y) and (up := _sibling(gate, other)):
            y = user
    expect(up is not None or gate.outputs is None)
    y = after_casts(y)

    edit.start(y)
    card_of(product)
    dtype = value(product).dtype
    narrows = value(y).dtype != dtype and value(y).device.type not in product.meta["autocast"]
    require(not narrows, "its activation's result has another type than the product")
    weight, bias = parameters_of(edit, gate, dtype)
    up_weight, up_bias = parameters_of(edit, up, dtype) if up else (None, None)
    x = edit.cast(gate.x, dtype)
    result = LinearCall(x=x, weight=weight, bias=bias, activation=name, up_weight=up_weight, up_bias=up_bias).emit(edit)
    if gate.reshapes:
        result = edit.emit(aten.reshape.default, result, edit.shape(value(y).shape))
    return edit.replace({y: result}, [each.product for each in (gate, up) if each], SHARED)


def _is_general_addmm(product: Node) -> bool:
    if not calls(product, aten.addmm):
        return False
    named = arguments(product)
    return number(named["alpha"]) != 1 or number(named["beta"]) != 1 or not is_channel_vector(named["self"], product)


def _fuse_addmm(edit: Edit, product: Node, activation: str, y: Node) -> None:
    """activation(addmm(c, a, b, beta, alpha))  ->  matmul(a, b, c=c, alpha, beta, activation)"""
    named, dtype = arguments(product), value(product).dtype
    alpha, beta = number(named["alpha"]), number(named["beta"])
    require(alpha is not None and beta is not None, "its addmm's alpha or beta depends on the data")
    edit.start(y)
    card_of(product)
    require(
        value(y).dtype == dtype and edit.has_modes_of(product),
        "its activation's result has another type than the product",
    )
    a, b, c = (edit.cast(named[name], dtype) for name in ("mat1", "mat2", "self"))
    call = MatmulCall(a=a, b=b, c=c if beta else None, alpha=alpha, beta=beta, activation=activation)  # type: ignore[arg-type]
    edit.replace({y: call.emit(edit)}, [product], SHARED)


def _activated(product: Node) -> tuple[Node, str, Node]:
    """Goes forward to the activation: its input, its name and its result."""
    node = product
    while (user := sole_user(node)) and (calls(user, *RESHAPES) or _added_bias(user)):
        node = user
    pieces = [piece for user in node.users for piece in (user, *user.users) if _is_piece_of(piece, node)]
    for candidate in [node, *pieces]:
        try:
            with tentative_guards():
                return candidate, *activation_of(candidate)
        except NoMatch:
            continue
    raise NoMatch


def _is_piece_of(piece: Node, whole: Node) -> bool:
    return calls(piece, aten.slice, operator.getitem) and (channel_range(piece) or [None])[0] is whole


def _added_bias(node: Node) -> tuple[Node, Node] | None:
    for product, bias in operands(node, aten.add):
        if calls(product, *PRODUCTS) and is_channel_vector(bias, product) and value(node).dtype == value(product).dtype:
            return product, bias
    return None


def projection_of(node: Node) -> Projection:
    """Goes back from a result to its product."""
    if part := channel_range(node):
        whole = projection_of(part[0])
        keeps_outputs = same_shape(value(part[0]).shape[-1:], value(whole.product).shape[-1:])
        expect(whole.outputs is None and part[1].step == 1 and keeps_outputs)
        return replace(whole, outputs=part[1])
    if calls(node, *RESHAPES):
        inner = projection_of(first(node))
        expect(inner.outputs is None and value(node).dtype == value(inner.product).dtype)
        return replace(inner, reshapes=(*inner.reshapes, node))
    if added := _added_bias(node):
        inner = projection_of(added[0])
        expect(inner.bias is None)
        return replace(inner, bias=added[1])

    expect(calls(node, *PRODUCTS))
    named = arguments(node)
    if calls(node, aten.linear):
        x, weight, bias = named["input"], named["weight"], named["bias"]
    elif calls(node, aten.addmm):
        x, weight, bias = named["mat1"], named["mat2"], named["self"]
        require(number(named["alpha"]) == 1 and number(named["beta"]) == 1, "its addmm has an alpha or a beta")
    else:
        x, weight, bias = node.args[0], node.args[1], None
    expect(value(weight).dim() == 2)
    require(bias is None or is_channel_vector(bias, node), "its bias is not one value for each output")
    return Projection(node, x, weight, not calls(node, aten.linear), bias)


def projection_behind(node: Node) -> Projection | None:
    """`projection_of`, for a node that need not be one."""
    try:
        with tentative_guards():
            return projection_of(node)
    except (NoMatch, Refusal):
        return None


def _sibling(gate: Projection, node: object) -> Projection | None:
    """The projection behind `node`, if it is one of the same input and shape as the gate's."""
    up = projection_behind(before_casts(node)) if is_tensor(node) else None
    if up is None or up.x is not gate.x or value(up.product).dtype != value(gate.product).dtype:
        return None
    ends = [value((each.product, *each.reshapes)[-1]).shape for each in (gate, up)]
    widths = [each.outputs and len(each.outputs) for each in (gate, up)]
    alike = same_shape(*ends) and same_shape(value(gate.product).shape, value(up.product).shape)
    # If something else reads `up`, the gate's activation is still worth fusing by itself.
    alone = up.outputs is not None or all(sole_user(each) for each in (up.product, *up.reshapes, node))  # type: ignore[arg-type]
    return up if alike and widths[0] == widths[1] and alone else None


def is_aligned(projection: Projection) -> bool:
    """Whether the widths suit vector loads. Other products are left to Inductor, which may pad them."""
    return all(isinstance(size, int) and size % native.VECTOR_ELEMENTS == 0 for size in value(projection.weight).shape)


def parameters_of(edit: Edit, projection: Projection, dtype: torch.dtype) -> tuple[Node, Node | None]:
    """The weight as [outputs, inputs] and the bias: views, and the casts that autocast would have made."""
    weight, bias = edit.cast(projection.weight, dtype), edit.cast(edit.vector(projection.bias), dtype)
    if projection.transposed:
        weight = edit.emit(aten.t.default, weight)
    if (outputs := projection.outputs) is not None:
        weight, bias = (x and edit.emit(aten.slice.Tensor, x, 0, outputs.start, outputs.stop) for x in (weight, bias))
    return weight, bias


PATTERNS = dict.fromkeys((op.default for op in PRODUCTS), fuse_linear)
