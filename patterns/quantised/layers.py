"""Finds the layers that have 8-bit weights, however they are spelled."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from fusedops.internals.graphs import INT_MM, SCALED_MM, SCALED_MM_V2
from fusedops.ops.library import native
from fusedops.patterns.capture.wrapped import QUANTISED
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.nodes import (
    PERMUTATIONS,
    RESHAPES,
    arguments,
    aten,
    before_casts,
    calls,
    first,
    is_cast,
    is_channel_vector,
    is_tensor,
    is_written,
    operands,
    same,
    same_shape,
    sole_user,
    value,
)
from fusedops.patterns.graph.per_row import is_one
from fusedops.patterns.linear.match import PRODUCTS, projection_of
from fusedops.patterns.quantised.widened import (
    Widened,
    before_regrouping,
    before_turn,
    bytes_behind,
    is_row_scale,
    scale_as_column,
)
from fusedops.refusal import Limit, NoMatch, Refusal, expect

SCALED_PRODUCTS = (SCALED_MM, SCALED_MM_V2)
BY_TENSOR_OR_ROW = ([0], [1])  # as torch's ScalingType numbers them


def spell_weight_only(edit: Edit, product: Node) -> None:
    """x @ cast(w).T * scale + bias, or the same with the scale on w  ->  linear(x, widened(w, scale), bias)"""
    weight, is_turned = before_turn(before_casts(expect(_weight_operand(product))))
    numbers, scale = _numbers_and_scale(before_casts(weight))
    numbers, is_turned_again = before_turn(numbers)
    layer, y = projection_of(product), product
    expect(layer.transposed == (is_turned != is_turned_again) and value(numbers).stride(1) == 1)
    outputs = value(numbers).shape[0]
    if scale is None:
        y, scale = _scaled(product)
        expect(layer.bias is None and value(scale).dim() <= value(first(y)).dim())
    else:
        expect(_is_along(scale, -1 if is_turned_again else -2, outputs))
    edit.start(y)
    _respell(edit, product, y, layer.x, _weight(edit, numbers, scale), layer.bias)


def spell_float8(edit: Edit, product: Node) -> None:
    """scaled_mm(x, w.T, x_scale, scale, bias)  ->  linear(widened(x, x_scale), widened(w, scale), bias)"""
    named = arguments(product)
    x, x_scale, scale = named["self"], named["scale_a"], named["scale_b"]
    if calls(product, SCALED_MM_V2):
        expect(named["recipe_a"] in BY_TENSOR_OR_ROW and named["recipe_b"] in BY_TENSOR_OR_ROW)
        expect(not any([*named["swizzle_a"], *named["swizzle_b"]]) and not named["contraction_dim"])
        [x_scale], [scale] = x_scale, scale
    numbers, is_turned = before_turn(named["mat2"])
    expect(is_turned and value(numbers).stride(1) == 1 and named.get("scale_result") is None)
    expect(value(x).dtype == value(numbers).dtype == torch.float8_e4m3fn and not is_written(x, numbers))
    expect(is_row_scale(x_scale, x) and _is_along(scale, -1, value(numbers).shape[0]))
    card = edit.start(product)
    is_whole = all(isinstance(size, int) and size % native.FLOAT8_STEP == 0 for size in value(numbers).shape)
    expect(card is None or (card.arch == 90 and is_whole and value(product).dtype != torch.float32))

    rows = before_regrouping(x)
    x = Widened(rows, scale_as_column(edit, x_scale, value(rows).shape[:-1])).emit(edit, value(product).dtype)
    _respell(edit, product, product, x, _weight(edit, numbers, scale, named["use_fast_accum"]), named["bias"])


def left_as_they_are(graph: Graph) -> Iterator[Refusal]:
    for node in graph.nodes:
        is_plain = node.target is F.linear or calls(node, *PRODUCTS)
        if calls(node, *SCALED_PRODUCTS, INT_MM) or (is_plain and QUANTISED in node.meta) or _reads_packed_weight(node):
            yield Limit("its weight is quantised in a way that our products do not read here", at=node)


def _reads_packed_weight(node: Node) -> bool:
    """Another library's op, which makes floats from a model's bytes."""
    if getattr(node.target, "namespace", "aten") in ("aten", "fusedops", "higher_order") or not is_tensor(node):
        return False
    inputs = (before_turn(each)[0] for each in node.all_input_nodes if is_tensor(each))
    has_packed = any(each.op == "placeholder" and value(each).dtype in (torch.uint8, torch.int8) for each in inputs)
    return has_packed and value(node).is_floating_point()


def _weight_operand(product: Node) -> Node | None:
    weight = product.args[2 if calls(product, aten.addmm) else 1]
    return weight if is_tensor(weight) and value(weight).dim() == 2 else None


def _numbers_and_scale(weight: Node) -> tuple[Node, Any]:
    if numbers := bytes_behind(weight):
        return numbers, None
    for cast, scale in operands(weight, aten.mul):
        if (
            (numbers := bytes_behind(cast))
            and is_tensor(scale)
            and same_shape(value(numbers).shape, value(weight).shape)
        ):
            return numbers, scale
    raise NoMatch


def _scaled(product: Node) -> tuple[Node, Node]:
    """The product times a scale for each output, and that scale."""
    before = product
    while calls(user := sole_user(before), *RESHAPES) and before_regrouping(user) is before_regrouping(product):
        before = user
    for own, scale in operands(user, aten.mul):
        if user and own is before and _is_along(scale, -1, value(product).shape[-1]):
            expect(value(user).dtype == value(product).dtype)
            return user, scale
    raise NoMatch


def _is_along(scale: Any, axis: int, count: Any) -> bool:
    """Whether it has `count` entries along this axis, or one, and one along every other."""
    if not is_tensor(scale) or value(scale).dim() == 0:
        return is_tensor(scale)
    sizes = enumerate(value(scale).shape, -value(scale).dim())
    return all(is_one(size) or (own == axis and same(size, count)) for own, size in sizes)


def _is_one_line(node: Node) -> bool:
    return sum(not is_one(size) for size in value(node).shape) <= 1


def _weight(edit: Edit, numbers: Node, scale: Node, has_fast_sums: bool = False) -> Widened:
    """A cast of the scale would be a launch for each layer, so it is left out."""
    while (calls(scale, *RESHAPES, *PERMUTATIONS) or is_cast(scale)) and _is_one_line(first(scale)):
        scale = first(scale)
    expect(value(scale).device == value(numbers).device and not is_written(numbers))
    return Widened(numbers, scale_as_column(edit, scale, value(numbers).shape[:1]), has_fast_sums)


def _respell(edit: Edit, product: Node, y: Node, x: Node, weight: Widened, bias: Node | None) -> None:
    """It takes in the reshapes around the product, and a bias after it."""
    dtype, whole = value(product).dtype, before_regrouping(x)
    expect(not product.meta["autocast"] and value(x).dtype == dtype and not is_written(x, whole))
    card_of(product)
    user = sole_user(y)
    if calls(user, *RESHAPES) and same_shape(value(user).shape[:-1], value(whole).shape[:-1]):
        y = user
    for own, added in operands(user := sole_user(y), aten.add):
        if bias is None and user and own is y and is_channel_vector(added, y) and value(user).dtype == dtype:
            y, bias = user, added
            break
    x = whole if same_shape(value(y).shape[:-1], value(whole).shape[:-1]) else x
    edit.move_to(y)
    result = edit.emit(aten.linear.default, x, weight.emit(edit, dtype), edit.cast(edit.vector(bias), dtype))
    if not same_shape(value(result).shape, value(y).shape):
        result = edit.emit(aten.reshape.default, result, edit.shape(value(y).shape))
    edit.replace({y: result})
