"""Cross entropy, with the linear layer before it if nothing else reads the logits."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from fusedops.ops.loss.gradients import train_cross_entropy
from fusedops.ops.loss.public import LinearLossCall
from fusedops.patterns.adapters.stand_in import stand_in_behind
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
    is_plain,
    is_tensor,
    is_written,
    number,
    number_of,
    operands,
    same,
    same_shape,
    value,
)
from fusedops.refusal import expect, require

REDUCTIONS = ("none", "mean", "sum")
SMALLEST_FACTOR = 1e-12  # the kernel holds the factors and their quotient in fp32
LEAST_VOCABULARY = 2048  # the kernel gives each row a whole block


@dataclass(frozen=True)
class Head:
    """The way from a linear layer to its cross entropy. Casts, constant factors and a tanh may lie on it."""

    loss: Node
    way: list[Node]  # from the linear on, without the loss

    @staticmethod
    def before(loss: Node) -> "Head":
        """Logits that are no wider than x are no near miss: there is no memory to save."""
        named = arguments(loss)
        way = [named["self"]]
        expect(value(way[0]).dim() == 2 and not value(named["target"]).is_floating_point())
        if not calls(loss, aten.cross_entropy_loss):
            expect(calls(way[0], aten.log_softmax) and is_last_axis(way[0].args[1], way[0]))
            way.insert(0, first(way[0]))
        while not calls(way[0], aten.linear):
            is_plain_step = is_cast(way[0]) or _moves_rows(way[0]) or calls(way[0], aten.tanh)
            way.insert(0, first(way[0]) if is_plain_step else expect(_scaling(way[0]))[0])
        _, weight, bias = arguments(way[0]).values()
        expect(value(weight).dim() == 2 and (bias is None or is_channel_vector(bias, way[0])))
        classes, width = map(number_of, value(weight).shape)
        expect(classes > width and stand_in_behind(weight) is None)
        return Head(loss, way)

    def other_readers(self) -> set[Node]:
        return {user for node in self.way for user in node.users} - {*self.way, self.loss}

    def fuse(self, edit: Edit) -> Node:
        """The new loss."""
        loss, linear = self.loss, self.way[0]
        x, weight, bias = arguments(linear).values()
        scale, softcap = scale_and_softcap(self.way)
        require(_is_plain(loss), "its cross entropy has class weights or label smoothing")

        edit.start(loss)
        card_of(linear)
        require(edit.has_modes_of(linear), "its logits and its loss are under different autocast or gradient modes")
        for step in filter(_moves_rows, self.way):
            if calls(step, aten.slice):
                x = edit.emit_on(step, x)
            else:
                x = edit.emit(aten.reshape.default, x, edit.shape([*value(step).shape[:-1], value(weight).shape[1]]))
        x, weight, bias = (edit.cast(node, value(linear).dtype) for node in (x, weight, edit.vector(bias)))
        target, ignored, reduction = _labels(edit, loss)
        call = LinearLossCall(x=x, weight=weight, bias=bias, target=target, ignore_index=ignored, reduction=reduction)
        return call.replace(scale=scale, softcap=softcap).emit(edit)


def fuse_loss(edit: Edit, loss: Node) -> None:
    """cross_entropy(rows(softcap(scale * linear(x, weight))), target)  ->  linear_cross_entropy(rows(x), weight, ...)

    Logits that something else reads are no near miss, since they have to exist.
    """
    head = Head.before(loss)
    expect(not head.other_readers())
    edit.replace({loss: head.fuse(edit)})


def scale_and_softcap(way: list[Node]) -> tuple[float, float]:
    """b * tanh(a * z) is a scale of a * b under a softcap of b."""
    factors = [1.0]
    for node in way:
        if calls(node, aten.tanh):
            factors.append(1.0)
        elif scaling := _scaling(node):
            factors[-1] *= scaling[1]
    scale, softcap = math.prod(factors), abs(factors[1]) if len(factors) > 1 else 0.0
    require(len(factors) <= 2, "its logits are capped twice")
    require(
        min(map(abs, factors)) > SMALLEST_FACTOR and abs(scale) < 1 / SMALLEST_FACTOR, "its logits' scale is extreme"
    )
    return scale, softcap


def _scaling(node: Node) -> tuple[Node, float] | None:
    """The tensor that is multiplied or divided by a constant, and the factor."""
    if calls(node, aten.div) and is_plain(node) and (divisor := number(node.args[1])):
        return first(node), 1 / divisor
    factors = ((x, number(other)) for x, other in operands(node, aten.mul) if is_tensor(x) and value(x).dim())
    return next(((x, factor) for x, factor in factors if factor is not None), None)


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
