"""A `flex_attention` call whose score and mask our kernel can express, and with less work."""

import math
from typing import Any

import torch
from torch.fx import Node

from fusedops.internals.graphs import FLEX_ATTENTION
from fusedops.ops.attention.calls import AttentionCall, PlanCall
from fusedops.patterns.attention.batch import Batch
from fusedops.patterns.attention.emit import attention_call
from fusedops.patterns.attention.steps import path_to_product, read_steps
from fusedops.patterns.capture.flex import SPELLED
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import aten, calls, first, may_need_gradient, number, results_of, value
from fusedops.patterns.graph.writes import storages
from fusedops.refusal import expect, require, require_within_limits

# flex_attention stores no mask and no bias. Ours must be small beside the work of the calls that share them.
ALWAYS_SMALL_BYTES, MOST_SHARERS = 16 << 20, 4


def fuse_flex(edit: Edit, flex: Node) -> None:
    """flex_attention(q, k, v, score_mod, block_mask)  ->  attention(q, k, v, softcap, bias, band, plan(mask))"""
    spelled: Any = expect(flex.kwargs.get(SPELLED))
    modified, mask = spelled
    named: Any = flex.args
    q, k, v, _, _, scale, _, captured, _ = named
    path, results = path_to_product(modified), dict(results_of(flex))
    expect(len(results) == len(flex.users))
    expect(calls(first(path[0]), aten.zeros))  # and so the stand-in, not a product that the score_mod has captured
    require_within_limits(results.keys() <= {0, 1}, "its flex_attention returns the largest scores")
    require(number(scale) is not None, "its scale depends on the data")
    edit.start(flex)
    edit.stop_at(flex.all_input_nodes)

    scores = read_steps(edit, path, lambda operand, _: operand, value(q).shape[-1])
    scores.scale, scores.empty_row = (scores.scale or 0.0) * (number(scale) or 0.0), 0.0
    scores.visibility.restrict(mask)
    for scaling, factor in scores.query_scalings:
        q = edit.emit(scaling, q, factor)
    call = attention_call(edit, q, k, v, scores, value(named[0]).dtype, Batch.of(edit, q, k, v))
    call = call.replace(with_lse=1 in results)
    require(not (call.with_lse and call.empty_rows), "its log-sum-exp counts keys that a finite fill hides")
    _require_little_stored(call, captured, sharers=len(mask.users))

    attention = call.emit(edit)
    replacements = edit.items_for(flex, attention)
    if call.with_lse:  # flex_attention's is in base 2
        replacements[results[1]] = edit.emit(aten.mul.Tensor, replacements[results[1]], 1 / math.log(2))
    edit.replace(replacements)


def _require_little_stored(call: AttentionCall, captured: Any, sharers: int) -> None:
    q, k = value(call.q), value(call.k)
    at_hand = set().union(*(storages(x) for x in captured if isinstance(x, Node)))
    stored = 0
    if call.plan_bits and not any(calls(user, AttentionCall.op) for user in call.plan_bits.users):
        stored += value(PlanCall.of(first(call.plan_bits)).mask).numel()
    for bias in filter(None, (call.bias, call.second_bias)):
        if not storages(bias) <= at_hand:
            stored += value(bias).numel() * value(bias).element_size()
        if may_need_gradient(bias) and bias.meta["grad_enabled"]:
            stored += math.prod(q.shape[:3]) * k.shape[2] * torch.float32.itemsize
    allowed = torch.sym_max(ALWAYS_SMALL_BYTES, min(sharers, MOST_SHARERS) * q.numel() * q.element_size())
    reason = "its flex_attention has a mask or a bias that is too large to store, so Inductor's kernel is the faster"
    require_within_limits(bool(stored <= allowed), reason)


PATTERNS = {FLEX_ATTENTION: fuse_flex}
