"""Follows the results of the packed attentions through the graph, and proves that nothing needs the skipped rows.

A skipped row holds zeros where eager holds a value. Padding again around an op that mixes tokens would therefore change
the real ones, so such an op turns the whole graph down.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from torch.fx import Graph, Node

from fusedops.ops.registry import ops
from fusedops.patterns.nodes import (
    RESHAPES,
    arguments,
    aten,
    calls,
    first,
    is_cast,
    is_written,
    number,
    operands,
    rounded,
    same,
    value,
)
from fusedops.patterns.padding.axes import Axes, Batch, has_tensors, links, shape_of
from fusedops.patterns.padding.mask import Flags, inputs_behind, key_padding
from fusedops.patterns.refusal import Refusal

READS_NO_VALUES = (aten.sym_size, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty)
SELECTIONS = (aten.slice, aten.narrow, aten.select, aten.index_select)


@dataclass
class Reach:
    batch: Batch
    padding: Flags
    attentions: Collection[Node]  # in order

    packed: dict[Node, Axes] = field(default_factory=dict)  # these run on packed rows
    readers: list[Node] = field(default_factory=list)  # these read one of them, padded again
    fills: dict[Node, float] = field(default_factory=dict)  # what eager has in the skipped rows, where that is known
    also_kept: list[Flags | int] = field(default_factory=list)  # tokens, or a position, that some reader needs

    # Padded results whose rows are each either right or skipped, with the node that last moved their rows.
    _loose: dict[Node, Node] = field(default_factory=dict)

    def follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            reached = [x for x in node.all_input_nodes if x in self.packed or x in self._loose]
            if node in self.attentions:
                self._take_attention(node, reached)
            elif not reached or (not self._returns_with_the_mask_added(node) and self._take_per_token(node, reached)):
                continue
            elif node.op == "output":
                self.readers.append(node)
                for result in filter(self.packed.__contains__, reached):
                    self._is_masked(result)  # logits that the model itself masks stay masked
            elif self._ignores_skipped_rows(node, reached) or self._take_loose(node, reached):
                self.readers.append(node)
            else:
                name = str(getattr(node.target, "overloadpacket", node.target)).rpartition(".")[2]
                raise Refusal(
                    f"`{name}` may read padded rows", "mask its input, or move it out of the compiled code", node
                )

    def _take_attention(self, node: Node, reached: list[Node]) -> None:
        axes, empty_rows = self.batch.heads_axes(), arguments(node)["empty_rows"]
        fits = all(x is empty_rows or (x in node.args[:3] and self.packed.get(x) == axes) for x in reached)
        if not fits or is_written(node, *node.all_input_nodes):
            raise Refusal("an attention's inputs are not plain rows of tokens", at=node)
        self.packed[node] = axes

    def _take_per_token(self, node: Node, reached: list[Node]) -> bool:
        if any(x in self._loose for x in reached) or not has_tensors(node) or is_written(node, *reached):
            return False
        axes = self.batch.result_axes(node, reached[0], self.packed[reached[0]])
        wanted = axes and self.batch.spans(node, axes) and self.batch.operand_axes(node, axes)
        if not axes or not wanted or any(wanted.get(x) != self.packed[x] for x in reached):
            return False
        self.packed[node] = axes
        return True

    def _ignores_skipped_rows(self, node: Node, reached: list[Node]) -> bool:
        if is_written(*reached):
            return False
        if calls(node, *READS_NO_VALUES) or _is_for_empty_rows(node) or self._returns_with_the_mask_added(node):
            return True
        if calls(
            node, aten.cross_entropy_loss, ops.linear_cross_entropy
        ):  # by convention, the labels of padded rows are ignored
            self._require_no_averaged_rows(node)
            return reached == [first(node)] and len(shape_of(first(node))) == 2 and self._has_rows(first(node))
        if any(x in self._loose for x in reached):
            return False
        if calls(node, ops._attention):
            return self._is_cross_attention(node, reached)
        return self._picks_one_position(node) or all(map(self._is_masked, reached))

    def _returns_with_the_mask_added(self, node: Node) -> bool:
        """As in `logits + (1 - mask) * -10000`. Zeros there would undo the model's own masking."""
        if not all(user.op == "output" for user in node.users):
            return False
        addends = (x for own, x in operands(node, aten.add) if own in self.packed and isinstance(x, Node))
        return any(
            inputs_behind(addend) == inputs_behind(self.padding.source)
            for addend in addends
            if addend not in self.packed
        )

    def _require_no_averaged_rows(self, loss: Node) -> None:
        """Under left padding, a shifted loss reads a row with no key, which a finite fill makes a mean of all V."""
        for named in map(arguments, self.attentions):
            if named["highest_offset"] is not None and calls(named["empty_rows"], aten.mean):
                reason = "its loss may read a padded row that averages all the others"
                raise Refusal(reason, "use a boolean mask, as sdpa does", loss)

    def _is_cross_attention(self, node: Node, reached: list[Node]) -> bool:
        """Keys that its own mask hides can hold anything finite."""
        padding, axes = key_padding(node), self.batch.heads_axes()
        keys_only = all(x in node.args[1:3] and x is not first(node) and self.packed[x] == axes for x in reached)
        return keys_only and padding is not None and self._keep(padding[1])

    def _picks_one_position(self, node: Node) -> bool:
        if not calls(node, aten.select, aten.slice):
            return False
        named, shape, axes = arguments(node), shape_of(first(node)), self.packed[first(node)]
        if named["dim"] % len(shape) - len(shape) != axes[-1] or not same(shape[axes[-1]], self.batch.length):
            return False
        position = named["index"] if calls(node, aten.select) else named["start"] or 0
        if not isinstance(position, int) or not (calls(node, aten.select) or shape_of(node)[axes[-1]] == 1):
            return False
        self.also_kept.append(position)
        return True

    def _is_masked(self, result: Node) -> bool:
        """Whether eager too has one constant in the padded rows, as before a masked mean or maximum."""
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
            known = isinstance(mask, Node) and has_tensors(mask) and mask not in self.packed
            if (
                known
                and fill is not None
                and (flags := Flags.of(mask, self.packed[node], self.batch, truth))
                and self._keep(flags)
            ):
                self.fills[result] = reduce(rounded, types, fill)
                return True
        return False

    def _keep(self, flags: Flags) -> bool:
        """Whatever these flags show is computed, so it does not matter whether they are the padding mask."""
        ready = flags.source < next(iter(self.attentions))
        self.also_kept += [flags] if ready else []
        return ready

    def _has_rows(self, node: Node) -> bool:
        return node in self._loose or -1 not in self.packed[node]

    def _take_loose(self, node: Node, reached: list[Node]) -> bool:
        """Ops that pick rows, and then ops on each row by itself, as in a classification head or before a loss."""
        origins = {self._loose.get(x, x) for x in reached}
        if not has_tensors(node) or len(origins) > 1 or not all(map(self._has_rows, reached)) or is_written(*reached):
            return False
        if reached == node.all_input_nodes[:1] and _moves_whole_rows(node):
            if _picks_by_constants(node, first(node) in self._loose):
                return False
            self._loose[node] = node
            return True
        found, rank = links(node) or {}, len(shape_of(node))
        rows = {axis: axis for axis in range(-rank, -1)}
        if not all(len(shape_of(x)) == rank and x in found and rows.items() <= found[x].items() for x in reached):
            return False
        self._loose[node] = origins.pop()
        return True


def _is_for_empty_rows(node: Node) -> bool:
    """The mean of V that an attention gives a query with no key."""
    readers = [reader for user in node.users for reader in (user.users if calls(user, aten.full_like) else [user])]

    def only_for_that(reader: Node) -> bool:
        others = arguments(reader)
        return others.pop("empty_rows") in (node, *node.users) and node not in others.values()

    return calls(node, aten.mean) and all(calls(x, ops._attention) and only_for_that(x) for x in readers)


def _picks_by_constants(node: Node, is_loose: bool) -> bool:
    """Such a row is wanted whatever the mask says, and here we can no longer tell which token's it is."""
    if calls(node, aten.index, aten.index_select):
        return not any(map(inputs_behind, node.all_input_nodes[1:]))
    return is_loose and (
        calls(node, aten.select) or (calls(node, *SELECTIONS) and shape_of(node)[arguments(node)["dim"]] == 1)
    )


def _moves_whole_rows(node: Node) -> bool:
    if not calls(node, *SELECTIONS, *RESHAPES, aten.squeeze, aten.unsqueeze, aten.index):
        return False
    before, after, named = shape_of(first(node)), shape_of(node), arguments(node)
    along_rows = not calls(node, *SELECTIONS) or named["dim"] % len(before) != len(before) - 1
    return along_rows and len(named.get("indices", ())) < len(before) and bool(after) and same(before[-1], after[-1])
