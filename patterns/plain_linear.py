"""Linears with no activation. They stay with the library, unless siblings can share a launch or ours is faster."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node

from fusedops import _native
from fusedops.ops.registry import ops
from fusedops.patterns.edit import Edit, card_of
from fusedops.patterns.linear import Projection, is_aligned, parameters_of, projection_of
from fusedops.patterns.nodes import (
    arguments,
    aten,
    calls,
    first,
    is_channel_vector,
    is_written,
    results_of,
    sole_user,
    value,
)
from fusedops.patterns.norm import is_plain_rms
from fusedops.patterns.refusal import expect

MAX_SIBLINGS = 3
FEW_ROWS = {"cuda": range(1, 17), "cpu": range(12, 65)}  # where our own products beat the library's
SHORT_DEPTH, SMALL_RESULT = 768, 1 << 20  # and on Hopper, as `beats_the_library` in csrc/cuda/launch/linear.cpp has it
LARGE_WEIGHT = 1 << 16  # elements; below that, a faster product on the CPU is lost in the rest


def _count(sizes: Sequence[Any]) -> int:
    """Dynamic sizes count as they are now, and packed rows as none. The ops are right for any number."""
    return math.prod(size if isinstance(size, int) else size.node.hint or 0 for size in sizes)


def has_few_rows(node: Node) -> bool:
    return _count(value(node).shape[:-1]) in FEW_ROWS[value(node).device.type]


def is_small(product: Node) -> bool:
    return _count(value(product).shape) <= SMALL_RESULT


def runs_on_hopper(node: Node) -> bool:
    card = card_of(node)
    return card is not None and card.arch == 90 and value(node).dtype != torch.float32


def _runs_on_our_products(node: Node) -> bool:
    card, is_wide = card_of(node), value(node).dtype == torch.float32
    if card is None:  # freezing repacks the weights for the library, which then is as fast
        return is_wide and has_few_rows(node) and not config.freezing
    return not is_wide and (card.arch == 90 or has_few_rows(node))


def _is_plain(node: Node) -> bool:
    if not calls(node, aten.linear) or is_written(*node.all_input_nodes):
        return False
    named = arguments(node)
    return value(named["weight"]).dim() == 2 and (named["bias"] is None or is_channel_vector(named["bias"], node))


def _take(edit: Edit, layer: Projection) -> None:
    """linear(x, weight, bias) or addmm(bias, x, weight)  ->  _linear(x, weight, bias, "none")"""
    product, dtype = layer.product, value(layer.product).dtype
    edit.start(product)
    joined = edit.emit(ops._linear.default, edit.cast(layer.x, dtype), *parameters_of(edit, layer, dtype), "none")
    edit.replace({product: joined})


def join_siblings(edit: Edit, linear: Node) -> None:
    """linear(x, w0), linear(x, w1), linear(x, w2)  ->  _sibling_linear(x, w0, w1, w2)"""
    expect(_is_plain(linear) and _runs_on_our_products(linear))
    x, dtype, siblings = first(linear), value(linear).dtype, [linear]
    for user in sorted(x.users):
        ready = user > linear and _is_plain(user) and all(read < linear for read in user.all_input_nodes)
        if ready and first(user) is x and value(user).dtype == dtype and len(siblings) < MAX_SIBLINGS:
            siblings.append(user)
    expect(len(siblings) > 1)
    edit.start(linear)
    parameters = [parameter for sibling in siblings for parameter in parameters_of(edit, projection_of(sibling), dtype)]
    joined = edit.emit(ops._sibling_linear.default, edit.cast(x, dtype), *parameters)
    edit.replace({sibling: edit.item(joined, index) for index, sibling in enumerate(siblings)})


def take_few_rows(edit: Edit, linear: Node) -> None:
    expect(_is_plain(linear) and _runs_on_our_products(linear) and has_few_rows(linear))
    _take(edit, projection_of(linear))


def take_short_product(edit: Edit, product: Node) -> None:
    expect(runs_on_hopper(product) and not is_written(*product.all_input_nodes))
    layer = projection_of(product)
    expect(is_aligned(layer))
    depth = value(layer.weight).shape[0 if layer.transposed else 1]
    waits_for_the_host = is_small(product) and not config.triton.cudagraphs
    expect(depth <= SHORT_DEPTH or waits_for_the_host)
    _take(edit, layer)


def take_long_product(edit: Edit, product: Node) -> None:
    """Where the CPU's library is slow. With a few rows the weights' bytes set the time, whoever multiplies."""
    result = value(product)
    expect(result.is_cpu and result.dtype == torch.float32 and _native.cpu_takes_long_products())
    expect(
        not is_written(*product.all_input_nodes) and _count(result.shape[:-1]) not in range(1, FEW_ROWS["cpu"].start)
    )
    layer = projection_of(product)
    expect(_count(value(layer.weight).shape) >= LARGE_WEIGHT)
    _take(edit, layer)


def folds_norms(x: Node) -> bool:
    """Only a GPU gains by saving a launch."""
    return value(x).is_cuda and _runs_on_our_products(x) and has_few_rows(x)


def split_add_norm(edit: Edit, fused: Node) -> None:
    """y, total = _add_norm(_linear(h), residual)  ->  total = _linear(h, residual), y = _norm(total)

    Alone this saves nothing, so it is done only where `join_input_norm` can then take the norm.
    """
    results = dict(results_of(fused))
    expect(len(results) == len(fused.users) == 2 and is_plain_rms(fused) and _normalised_reader(results[0]) is not None)
    residual, product = sorted(arguments(fused)[name] for name in ("x", "residual"))
    expect(calls(product, ops._linear) and sole_user(product) is fused and product is not residual)
    named = arguments(product)
    expect(named["residual"] is None and value(product).dtype == value(residual).dtype == value(results[0]).dtype)
    edit.start(fused)
    total = edit.emit(product.target, *(named | {"residual": residual}).values())
    edit.replace({results[0]: edit.emit(ops._norm.default, total, None, *fused.args[2:]), results[1]: total})


def join_input_norm(edit: Edit, norm: Node) -> None:
    """_linear(_norm(x, gain))  ->  _linear(x, gain), and the same for siblings"""
    named, linear = arguments(norm), expect(_normalised_reader(norm))
    expect(is_plain_rms(norm) and not named["residual"] and value(named["x"]).dtype == value(norm).dtype)
    edit.start(linear)
    taken = {"x": named["x"], "gain": named["weight"], "eps": named["eps"], "gain_offset": named["weight_offset"]}
    joined = edit.emit(linear.target, *(arguments(linear) | taken).values())
    if calls(linear, ops._linear):
        edit.replace({linear: joined})
    else:
        edit.replace({old: edit.item(joined, index) for index, old in results_of(linear)})


def _normalised_reader(y: Node) -> Node | None:
    """The one linear op that reads y, and only as its input."""
    user = sole_user(y)
    if not calls(user, ops._linear, ops._sibling_linear) or arguments(user)["gain"] or not folds_norms(y):
        return None
    return user if first(user) is y and y not in user.args[1:] else None
