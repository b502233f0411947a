"""Follows the results of the packed attentions through the graph, and proves for each reader which rows it needs.

A skipped row holds zeros where eager holds a value. Only a returned tensor that runs along the length may show that.
A reader with no proof turns the whole graph down.
"""

import sys
from collections.abc import Collection
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from fusedops.ops.attention.calls import AttentionCall
from fusedops.ops.loss.public import LinearLossCall
from fusedops.patterns.attention.scores import LOW_ADDEND
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    arguments,
    aten,
    calls,
    first,
    is_cast,
    is_tensor,
    is_written,
    may_need_gradient,
    number,
    operands,
    rounded,
    value,
)
from fusedops.patterns.graph.per_row import has_tensors, inputs_behind, is_equal, is_one, shape_of
from fusedops.patterns.padding.axes import Axes, Batch
from fusedops.patterns.padding.mask import SHOWING_BIAS, Flags, attention_at, key_mask
from fusedops.patterns.padding.needs import Needs
from fusedops.patterns.padding.picks import Pick
from fusedops.refusal import NoMatch, Refusal, expect

READS_NO_VALUES = (aten.sym_size, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty)
LOSSES = (aten.cross_entropy_loss, aten.nll_loss_nd, LinearLossCall.op)
MOST_PICKED = 0.5  # the share of the tokens that one reader may ask for. Beyond it there is little left to skip.


class Reach:
    def __init__(self, edit: Edit, batch: Batch, padding: Flags, attentions: Collection[Node]) -> None:
        """The attentions must be in the graph's order."""
        self.edit, self.batch, self.padding, self.attentions = edit, batch, padding, attentions
        self.packed: dict[Node, Axes] = {}  # these run on packed rows
        self.readers: dict[Node, None] = {}  # these read one of them, padded again
        self.fills: dict[Node, float] = {}  # what eager has in the skipped rows, where that is known
        self.needs = Needs(edit, next(iter(attentions)), batch, padding, self.packed)
        self._picks: dict[Node, Pick] = {}  # readers whose results still hold skipped rows

    def follow(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            reached = [x for x in node.all_input_nodes if x in self.packed or x in self._picks]
            if node in self.attentions:
                self._take_attention(node, reached)
            elif node.op == "output":
                self._take_outputs(reached)
                self.readers[node] = None
            elif reached and (self._added_mask(node) or not self._take_per_token(node, reached)):
                try:
                    self._take_reader(node, reached)
                except NoMatch:
                    raise _refusal(node) from None
                self.readers[node] = None

    def is_end_of_cache(self, node: Node) -> bool:
        """The last tokens of K or V, as a sliding window's cache returns them. They still run along the length."""
        if not calls(node, aten.slice) or not _is_only_returned(node):
            return False
        named = arguments(node)
        forms = [named["self"], *filter(is_cast, named["self"].users)]  # under autocast the cache may be wider
        readers = ((attention_at(user), form) for form in forms for user in form.users if user in self.attentions)
        is_cache = any(call.names_of(form) & {"k", "v"} for call, form in readers)
        return is_cache and named["dim"] in (2, -2) and named["step"] == 1 and named["end"] in (None, sys.maxsize)

    def _take_attention(self, node: Node, reached: list[Node]) -> None:
        call, axes = attention_at(node), self.batch.heads_axes()
        fits = all(call.names_of(x) <= {"q", "k", "v"} and self.packed.get(x) == axes for x in reached)
        if not fits or is_written(node, *node.all_input_nodes):
            raise Refusal("an attention's inputs are not plain rows of tokens", at=node)
        self.packed[node] = axes

    def _take_per_token(self, node: Node, reached: list[Node]) -> bool:
        if any(x in self._picks for x in reached) or not has_tensors(node) or is_written(node, *reached):
            return False
        axes = self.batch.result_axes(node, reached[0], self.packed[reached[0]])
        wanted = axes and self.batch.spans(node, axes) and self.batch.operand_axes(node, axes)
        if not axes or not wanted or any(wanted.get(x) != self.packed[x] for x in reached):
            return False
        self.packed[node] = axes
        return True

    def _take_outputs(self, results: list[Node]) -> None:
        """Logits that the model itself masks stay masked."""
        for result in results:
            if result in self._picks:
                raise _refusal(result)
            if (masked := self._masked(result)) and masked[1] != 0:
                try:
                    self._keep_masked(result, *masked)
                except NoMatch:
                    raise _refusal(result) from None

    def _take_reader(self, node: Node, reached: list[Node]) -> None:
        """Keeps the rows that the node needs. Raises NoMatch if it cannot tell which they are."""
        expect(not is_written(*reached))
        if calls(node, *READS_NO_VALUES) or _is_for_empty_rows(node) or self.is_end_of_cache(node):
            return
        if added := self._added_mask(node):
            own, addend = added
            counts = self.edit.emit(aten.le.Scalar, self.needs.early(addend), LOW_ADDEND)
            self.needs.keep_numbered(self._pick(own).numbers, self.edit.emit(aten.logical_not.default, counts))
        elif calls(node, *LOSSES) and reached == [first(node)]:
            self._keep_labelled(node)
        elif all(masks := [self._masked(x) for x in reached]):
            for result, masked in zip(reached, masks, strict=True):
                self._keep_masked(result, *expect(masked))
        elif calls(node, AttentionCall.op):
            self._keep_keys(node, reached)
        elif (position := self._position(node)) is not None:
            self.needs.rows.append(position)
        else:
            expect(len(reached) == 1 and not is_written(node))
            pick = self._pick(reached[0]).after(node, reached[0], self.needs)
            if pick.share <= MOST_PICKED:
                self.needs.keep_numbered(pick.numbers)
            else:
                self._picks[node] = pick

    def _pick(self, node: Node) -> Pick:
        expect(is_tensor(node))
        return self._picks.get(node) or Pick(self.needs.numbers(node, self.packed[node]))

    def _position(self, node: Node) -> int | None:
        """The one position that a pooler takes, which costs less to keep than a list of tokens."""
        if not calls(node, aten.select, aten.slice) or first(node) not in self.packed:
            return None
        named, shape, axis = arguments(node), shape_of(first(node)), self.packed[first(node)][-1]
        if named["dim"] % len(shape) - len(shape) != axis or not is_equal(shape[axis], self.batch.length):
            return None
        if calls(node, aten.select):
            return named["index"] if isinstance(named["index"], int) else None
        return named["start"] or 0 if named["start"] in (None, 0, -1) and is_one(shape_of(node)[axis]) else None

    def _added_mask(self, node: Node) -> tuple[Node, Node] | None:
        """The terms of a returned `logits + (1 - mask) * -10000`. Zeros there would undo the model's own masking."""
        for own, addend in operands(node, aten.add) if _is_only_returned(node) else ():
            is_apart = own in self.packed and is_tensor(addend) and addend not in self.packed
            if is_apart and addend not in self._picks and inputs_behind(addend) == inputs_behind(self.padding.source):
                return own, addend
        return None

    def _keep_labelled(self, loss: Node) -> None:
        """A loss needs the rows whose labels it does not ignore. A soft label ignores its row if it is all zeros."""
        emit, named, logits = self.edit.emit, arguments(loss), first(loss)
        classes = -1 if calls(loss, LinearLossCall.op) else 1
        if calls(loss, LinearLossCall.op):
            LinearLossCall.of(loss).require_only(
                "x", "weight", "target", "bias", "ignore_index", "reduction", "scale", "softcap"
            )
        expect(value(logits).dim() >= 2 and list(named.values()).count(logits) == 1)
        pick, target = self._pick(logits), named["target"]
        expect(not pick.varies_along(classes))
        if value(target).is_floating_point():
            expect(number(named["label_smoothing"]) == 0 and not (self.edit.trains and may_need_gradient(target)))
            labelled = emit(aten.any.dim, emit(aten.ne.Scalar, self.needs.early(target), 0), classes)
        else:
            target, ignored = self.needs.early((target, named["ignore_index"]))
            labelled = emit(aten.ne.Scalar, self.edit.cast(target, torch.int64), ignored)
        if self.packed.get(logits) == (-2,) and value(logits).dim() == 2:
            self.needs.keep(Flags(labelled, True))
        else:
            self.needs.keep_numbered(emit(aten.squeeze.dim, pick.numbers, classes), labelled)

    def _keep_keys(self, attention: Node, reached: list[Node]) -> None:
        """A cross-attention needs the keys that its mask shows, and under a finite fill all if it shows none."""
        call, axes = attention_at(attention), self.batch.heads_axes()
        expect(all(call.names_of(x) <= {"k", "v"} and self.packed.get(x) == axes for x in reached))
        mask = expect(key_mask(attention))
        self.needs.keep(mask.flags)
        if mask.is_finite:
            expect(mask.stands_alone and mask.band == (None, None))
            emit, sizes = self.edit.emit, [self.needs.samples, self.needs.length]
            flags = Flags(self.needs.early(mask.flags.source), mask.flags.nonzero, mask.flags.is_bias)
            seen = emit(aten.any.dim, flags.emit(self.edit, sizes, SHOWING_BIAS), 1, True)
            self.needs.keep(Flags(emit(aten.expand.default, seen, sizes), False))

    def _masked(self, result: Node) -> tuple[Flags, float] | None:
        """The constant that eager has outside these tokens, as before a masked mean or maximum."""
        if result not in self.packed:
            return None
        node = result
        types: list[Any] = []
        while is_cast(node) and first(node) in self.packed:
            types.insert(0, value(node).dtype)
            node = first(node)
        options: list[tuple[Any, bool, float | None]] = [(weight, True, 0.0) for _, weight in operands(node, aten.mul)]
        if calls(node, aten.masked_fill):
            options = [(node.args[1], False, number(node.args[2]))]
        elif calls(node, aten.where) and len(node.args) == 3:
            options = [(first(node), True, number(node.args[2])), (first(node), False, number(node.args[1]))]
        for mask, truth, fill in options:
            if is_tensor(mask) and mask not in self.packed and fill is not None:
                flags = Flags.of(mask, self.packed[node], self.batch, truth)
                if flags and not (self.edit.trains and may_need_gradient(flags.source)):
                    return flags, reduce(rounded, types, fill)
        return None

    def _keep_masked(self, result: Node, flags: Flags, fill: float) -> None:
        """Whatever these flags show is computed, so it does not matter whether they are the padding mask."""
        self.needs.keep(flags)
        self.fills[result] = fill


def _refusal(node: Node) -> Refusal:
    name = str(getattr(node.target, "overloadpacket", node.target)).rpartition(".")[2]
    return Refusal(f"`{name}` may read padded rows", "mask its input, or move it out of the compiled code", node)


def _is_only_returned(node: Node) -> bool:
    return all(user.op == "output" for user in node.users)


def _is_for_empty_rows(node: Node) -> bool:
    """The mean of V that an attention gives a query with no key."""
    readers = [reader for user in node.users for reader in (user.users if calls(user, aten.full_like) else [user])]

    def only_for_that(reader: Node) -> bool:
        call = attention_at(reader)
        return call.empty_rows in (node, *node.users) and call.names_of(node) <= {"empty_rows"}

    return calls(node, aten.mean) and all(calls(x, AttentionCall.op) and only_for_that(x) for x in readers)
