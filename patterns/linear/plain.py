"""Linears with no activation. They stay with the library, unless siblings can share a launch or ours is faster."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fusedops.internals.inductor import config
from fusedops.ops.call import Call
from fusedops.ops.library import native
from fusedops.ops.linear.calls import SIBLING_LAYERS, LinearCall, SiblingLinearCall
from fusedops.ops.norm.calls import AddNormCall, NormCall
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.nodes import (
    arguments,
    aten,
    calls,
    first,
    is_channel_vector,
    is_ours,
    is_written,
    results_of,
    sole_user,
    value,
)
from fusedops.patterns.linear.match import is_aligned, parameters_of, projection_of
from fusedops.patterns.norm.joins import PLAIN_RMS
from fusedops.refusal import expect

# Where our own products beat the library's.
FEW_ROWS = {"cuda": range(1, native.MAX_FEW_ROWS + 1), "cpu": range(native.MIN_SHORT_ROWS, native.MAX_SHORT_ROWS + 1)}
SMALL_RESULT = 1 << 20  # elements; up to that, the library's time on the host outweighs its product
LARGE_WEIGHT = 1 << 16  # elements; below that, a faster product on the CPU saves no time that shows
LAYER = ("x", "weight", "bias", "activation", "up_weight", "up_bias")
CACHES, HEAD_NORMS = ("k_cache", "v_cache", "slots"), ("q_gain", "k_gain", "eps", "gain_offset")
# The products' arguments that do not care what a weight is made of.
STORED_ANYHOW = (
    *(*LAYER, *SIBLING_LAYERS, "residual", "gain", "x_gain", "x_eps", "x_gain_offset"),
    *(*HEAD_NORMS, *CACHES, "cos", "sin", "q_heads", "k_heads", "interleaved"),
)


def _count(sizes: Sequence[Any]) -> int:
    """The product of the sizes in this call, or 0 with packed rows. It only chooses a kernel, so it needs no guard."""
    return math.prod(size if isinstance(size, int) else size.node.hint or 0 for size in sizes)


def has_few_rows(node: Node) -> bool:
    return _count(value(node).shape[:-1]) in FEW_ROWS[value(node).device.type]


def is_small(product: Node) -> bool:
    return _count(value(product).shape) <= SMALL_RESULT


def _is_on_hopper(node: Node) -> bool:
    card = card_of(node)
    return card is not None and card.arch == 90


def runs_on_hopper(node: Node) -> bool:
    return _is_on_hopper(node) and value(node).dtype != torch.float32


def _has_float32_product(node: Node) -> bool:
    return _is_on_hopper(node) and value(node).dtype == torch.float32 and not native.allows_tf32()


def _has_pair_product(node: Node) -> bool:
    return value(node).is_cpu and value(node).dtype == torch.bfloat16 and native.cpu_takes_pair_products()


def _runs_on_our_products(node: Node) -> bool:
    is_wide = value(node).dtype == torch.float32
    if card_of(node) is None:  # freezing repacks the weights for the library, which then is as fast
        return ((is_wide and has_few_rows(node)) or _has_pair_product(node)) and not config.freezing
    if is_wide:
        return _has_float32_product(node) and not has_few_rows(node)
    return _is_on_hopper(node) or has_few_rows(node)


def _is_plain(node: Node) -> bool:
    if not calls(node, aten.linear) or is_written(*node.all_input_nodes):
        return False
    named = arguments(node)
    return value(named["weight"]).dim() == 2 and (named["bias"] is None or is_channel_vector(named["bias"], node))


def as_ours(edit: Edit, product: Node) -> Any:
    """Our call as it is, or one for ATen's linear or addmm."""
    if is_ours(product):
        return Call.of(product)
    layer, dtype = projection_of(product), value(product).dtype
    x, (weight, bias) = edit.cast(layer.x, dtype), parameters_of(edit, layer, dtype)
    return LinearCall(x=x, weight=weight, bias=bias)


def _take(edit: Edit, product: Node) -> None:
    """linear(x, weight, bias) or addmm(bias, x, weight)  ->  _linear(x, weight, bias, "none")"""
    edit.start(product)
    edit.replace({product: as_ours(edit, product).emit(edit)})


def join_siblings(edit: Edit, linear: Node) -> None:
    """linear(x, w0), linear(x, w1), linear(x, w2)  ->  _sibling_linear(x, w0, w1, w2)"""
    expect(_is_plain(linear) and _runs_on_our_products(linear))
    x, dtype, siblings = first(linear), value(linear).dtype, [linear]
    for user in sorted(x.users):
        ready = user > linear and _is_plain(user) and all(read < linear for read in user.all_input_nodes)
        if ready and first(user) is x and value(user).dtype == dtype and len(siblings) < native.MAX_SIBLINGS:
            siblings.append(user)
    expect(len(siblings) > 1)
    edit.start(linear)
    layers = [parameters_of(edit, projection_of(sibling), dtype) for sibling in siblings]
    joined = SiblingLinearCall(x=edit.cast(x, dtype), **SiblingLinearCall.naming(layers)).emit(edit)
    edit.replace({sibling: edit.item(joined, index) for index, sibling in enumerate(siblings)})


def take_few_rows(edit: Edit, linear: Node) -> None:
    expect(_is_plain(linear) and _runs_on_our_products(linear))
    rows = _count(value(linear).shape[:-1])
    expect(has_few_rows(linear) or (runs_on_hopper(linear) and 0 < rows <= native.MAX_HOPPER_FEW_ROWS))
    _take(edit, linear)


def take_short_product(edit: Edit, product: Node) -> None:
    expect(runs_on_hopper(product) and not is_written(*product.all_input_nodes))
    layer = projection_of(product)
    expect(is_aligned(layer))
    depth = value(layer.weight).shape[0 if layer.transposed else 1]
    waits_for_the_host = is_small(product) and not config.triton.cudagraphs
    expect(depth <= native.SHORT_DEPTH or waits_for_the_host)
    _take(edit, product)


def take_long_product(edit: Edit, product: Node) -> None:
    """Takes a large linear where the library is slow. With a few rows memory sets the time, so it stays."""
    result = value(product)
    is_slow = result.is_cpu and result.dtype == torch.float32 and native.cpu_takes_long_products()
    expect(is_slow or _has_float32_product(product) or (_has_pair_product(product) and not config.freezing))
    expect(
        not is_written(*product.all_input_nodes) and _count(result.shape[:-1]) not in range(1, FEW_ROWS["cpu"].start)
    )
    layer = projection_of(product)
    expect(_count(value(layer.weight).shape) >= LARGE_WEIGHT)
    _take(edit, product)


def folds_norms(x: Node) -> bool:
    """Whether the linear kernel should normalise x itself. That saves a launch, so only a GPU gains."""
    return value(x).is_cuda and _runs_on_our_products(x) and has_few_rows(x)


def split_add_norm(edit: Edit, fused: Node) -> None:
    """y, total = _add_norm(_linear(h), residual)  ->  total = _linear(h, residual), y = _norm(total)

    Alone this saves nothing, so it is done only where `join_input_norm` can then take the norm.
    """
    norm, results = AddNormCall.of(fused), dict(results_of(fused))
    norm.require_only(*PLAIN_RMS, "residual")
    expect(len(results) == len(fused.users) == 2 and norm.weight is not None)
    _normalised_reader(results[0])
    residual, product = sorted((norm.x, norm.residual))
    expect(calls(product, LinearCall.op) and sole_user(product) is fused and product is not residual)
    linear = LinearCall.of(product)
    linear.require_only(*LAYER, "gain", "eps", "gain_offset")
    expect(value(product).dtype == value(residual).dtype == value(results[0]).dtype)
    edit.start(fused)
    total = linear.replace(residual=residual).emit(edit)
    edit.replace({results[0]: norm.to(NormCall, x=total, residual=None).emit(edit), results[1]: total})


def join_input_norm(edit: Edit, y: Node) -> None:
    """_linear(_norm(x, gain))  ->  _linear(x, gain), and the same for siblings"""
    norm, linear = NormCall.of(y), _normalised_reader(y)
    norm.require_only(*PLAIN_RMS)
    expect(norm.weight is not None and value(norm.x).dtype == value(y).dtype)
    edit.start(linear)
    joined = (
        Call.of(linear).replace(x=norm.x, gain=norm.weight, eps=norm.eps, gain_offset=norm.weight_offset).emit(edit)
    )
    edit.replace(edit.items_for(linear, joined))


def _normalised_reader(y: Node) -> Node:
    """The one linear op that reads y, and only as its input."""
    user = expect(sole_user(y))
    expect(calls(user, LinearCall.op, SiblingLinearCall.op) and folds_norms(y))
    call = Call.of(user)
    call.require_only(*LAYER, *SIBLING_LAYERS, "residual")
    expect(call.names_of(y) == {"x"})
    return user
