"""Cross entropy, with the linear layer before it if nothing else reads the logits."""

import torch
from torch.fx import Node

from fusedops.ops.loss.gradients import train_cross_entropy
from fusedops.ops.loss.public import LinearLossCall
from fusedops.patterns.graph.edit import Edit, card_of
from fusedops.patterns.graph.nodes import (
    RESHAPES,
    arguments,
    aten,
    before_widening,
    calls,
    first,
    is_cast,
    is_channel_vector,
    is_last_axis,
    is_written,
    number,
    number_of,
    same,
    same_shape,
    sole_user,
    value,
)
from fusedops.refusal import expect, require

REDUCTIONS = ("none", "mean", "sum")
LEAST_VOCABULARY = 2048  # the kernel gives each row a whole block


def fuse_loss(edit: Edit, loss: Node) -> None:
    """cross_entropy(rows(linear(x, weight, bias)), target)  ->  linear_cross_entropy(rows(x), weight, target, bias)

    Logits that something else reads, or that are no wider than x, are no near miss: there is no memory to save.
    """
    named = arguments(loss)
    logits = named["self"]
    expect(value(logits).dim() == 2 and not value(named["target"]).is_floating_point())
    if not calls(loss, aten.cross_entropy_loss):
        expect(calls(logits, aten.log_softmax) and sole_user(logits) and is_last_axis(logits.args[1], logits))
        logits = first(logits)
    steps: list[Node] = []
    while sole_user(logits) and (is_cast(logits) or _moves_rows(logits)):
        steps.insert(0, logits)
        logits = first(logits)
    expect(calls(logits, aten.linear) and sole_user(logits))
    x, weight, bias = arguments(logits).values()
    expect(value(weight).dim() == 2 and (bias is None or is_channel_vector(bias, logits)))
    classes, width = map(number_of, value(weight).shape)
    expect(classes > width)
    require(_is_plain(loss), "its cross entropy has class weights or label smoothing")

    edit.start(loss)
    card_of(logits)
    require(edit.has_modes_of(logits), "its logits and its loss are under different autocast or gradient modes")
    for step in filter(_moves_rows, steps):
        if calls(step, aten.slice):
            x = edit.emit_on(step, x)
        else:
            x = edit.emit(aten.reshape.default, x, edit.shape([*value(step).shape[:-1], width]))
    x, weight, bias = (edit.cast(node, value(logits).dtype) for node in (x, weight, edit.vector(bias)))
    target, ignore_index, reduction = _labels(edit, loss)
    call = LinearLossCall(x=x, weight=weight, bias=bias, target=target, ignore_index=ignore_index, reduction=reduction)
    edit.replace({loss: call.emit(edit)})


def take_log_sums(edit: Edit, loss: Node) -> None:
    """cross_entropy(logits, target)  ->  train_cross_entropy(logits, target), over a vocabulary"""
    logits, target = first(loss), arguments(loss)["target"]
    expect(value(logits).dim() == 2 and not value(target).is_floating_point() and _is_plain(loss))
    expect(number_of(value(logits).shape[1]) >= LEAST_VOCABULARY)
    edit.start(loss)
    narrow = before_widening(logits)
    while calls(narrow, *RESHAPES):
        narrow = before_widening(first(narrow))
    expect(not is_written(logits, narrow))
    if value(narrow).dtype == value(logits).dtype:
        narrow = logits
    elif not same_shape(value(narrow).shape, value(logits).shape):
        narrow = edit.emit(aten.reshape.default, narrow, [-1, number_of(value(logits).shape[1])])
    edit.replace({loss: edit.emit(train_cross_entropy, narrow, *_labels(edit, loss))})


def _is_plain(loss: Node) -> bool:
    named = arguments(loss)
    return named["weight"] is None and number(named.get("label_smoothing", 0)) == 0


def _labels(edit: Edit, loss: Node) -> tuple[Node, int, str]:
    named = arguments(loss)
    return edit.cast(named["target"], torch.int64), number_of(named["ignore_index"]), REDUCTIONS[named["reduction"]]


def _moves_rows(node: Node) -> bool:
    if calls(node, aten.slice):
        return not is_last_axis(arguments(node)["dim"], node)
    return (
        calls(node, *RESHAPES) and value(node).dim() > 0 and same(value(node).shape[-1], value(first(node)).shape[-1])
    )


PATTERNS = dict.fromkeys((aten.cross_entropy_loss.default, aten.nll_loss_nd.default), fuse_loss)
