"""Replacing part of a graph, with the checks that every pattern needs."""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node

from fusedops.internals.dispatch import tree_leaves
from fusedops.internals.graphs import ENTER_INFERENCE_MODE, is_erased
from fusedops.internals.tracing import FakeTensor
from fusedops.ops.library import native
from fusedops.patterns.graph.guards import tentative_guards
from fusedops.patterns.graph.layout import axis_order, evaluate, follow_layout
from fusedops.patterns.graph.nodes import (
    FLOATS,
    KEPT_META,
    MODES,
    aten,
    calls,
    cuts_gradient,
    is_ours,
    is_tensor,
    is_written,
    results_of,
    same_shape,
    size_nodes,
    trains,
    value,
)
from fusedops.patterns.graph.writes import Writes, erase_unused, is_pure, storages
from fusedops.refusal import NoMatch, Refusal, require


class Editor:
    """What the edits of one graph share."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.writes = Writes(graph)
        self.writes.mark(graph)
        self.input_storages = set().union(*map(storages, graph.find_nodes(op="placeholder")))
        self.shared: dict[Any, Node] = {}
        self.sizes = size_nodes(graph)
        values = (node.meta.get("val") for node in graph.nodes)
        self.fake_mode = next((tensor.fake_mode for tensor in values if isinstance(tensor, FakeTensor)), None)
        self.trains = trains(graph)
        self.inference_starts = graph.find_nodes(op="call_function", target=ENTER_INFERENCE_MODE)
        records_gradients = any(node.meta.get("grad_enabled") for node in graph.nodes)
        self.cuts_gradients = records_gradients and any(map(cuts_gradient, graph.nodes))

    def join(self, anchors: Sequence[Any], pattern: Callable[["Edit", Node], None]) -> None:
        """Tries the pattern at each call of the anchors. Where it does not apply, there is nothing to report."""
        for node in list(self.graph.nodes):
            if calls(node, *anchors) and not is_erased(node):
                with suppress(NoMatch, Refusal), Edit(self) as edit:
                    pattern(edit, node)


def card_of(node: Node) -> native.Card | None:
    """The GPU that holds this tensor, or None for the CPU. Refuses whatever our kernels cannot run on."""
    tensor = value(node)
    require(tensor.dtype in FLOATS, f"its type is {tensor.dtype}", "use float32, float16 or bfloat16")
    require(tensor.device.type in ("cpu", "cuda"), f"it runs on {tensor.device.type}", "use a CPU or an NVIDIA GPU")
    try:
        return native.Card.of_device(tensor.device.index) if tensor.is_cuda else None
    except RuntimeError as error:
        raise Refusal(str(error).removeprefix("fusedops: ")) from None


def dying_with(results: Iterable[Node], *spared: Node | None) -> set[Node]:
    """The results, and every node that nothing else would need. The search goes no further back than `spared`."""
    dying, pending = set(results), list(results)
    while pending:
        for node in (operand for operand in pending.pop().all_input_nodes if operand not in spared):
            if node not in dying and is_pure(node) and not calls(node, aten.sym_size) and dying.issuperset(node.users):
                dying.add(node)
                pending.append(node)
    return dying


class Edit:
    """One attempt at a replacement. The graph and its guards are as they were unless `replace` succeeds.

    A pattern calls `start`, builds the new nodes with `emit`, and ends with `replace`.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor, self.trains = editor, editor.trains
        self.enters_inference_mode = bool(editor.inference_starts)
        self._guards = tentative_guards()
        self._emitted: list[Node] = []
        self._reads: set[Node] = set()

    def __enter__(self) -> "Edit":
        self._guards.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._guards.__exit__(*error)
        for node in reversed(self._emitted):
            if not node.users and not is_erased(node):
                node.graph.erase_node(node)

    def start(self, last: Node) -> native.Card | None:
        """New nodes go just before `last`, the final node of the match. Returns the card that it runs on."""
        self.move_to(last)
        return card_of(last if is_tensor(last) else last.all_input_nodes[0])

    def move_to(self, node: Node) -> None:
        self._last = node

    def has_modes_of(self, node: Node) -> bool:
        """Whether autocast and gradients are set here as they are at the node."""
        return all(node.meta.get(mode) == self._last.meta.get(mode) for mode in MODES)

    def emit(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds a call to the graph. The op must be one that autocast leaves alone."""
        return self._emit(target, args, kwargs, {})

    def emit_as(self, node: Node, *args: Any, **kwargs: Any) -> Node:
        """The node's op on other arguments, under its autocast."""
        return self._emit(node.target, args, kwargs, node.meta["autocast"])

    def emit_under(self, node: Node, target: Any, *args: Any) -> Node:
        """Any op, under the node's autocast."""
        return self._emit(target, args, {}, node.meta["autocast"])

    def emit_on(self, node: Node, operand: Node) -> Node:
        """The node's op with another first operand."""
        _, *options = node.args
        return self.emit(node.target, operand, *options, **node.kwargs)

    def _emit(self, target: Any, args: Any, kwargs: Any, autocast: Mapping[str, torch.dtype]) -> Node:
        with self._editor.graph.inserting_before(self._last):
            node = self._editor.graph.call_function(target, args, kwargs)
        self._emitted.append(node)
        self._reads.update(node.all_input_nodes)
        node.meta = {key: self._last.meta[key] for key in (*KEPT_META, *MODES, "tracked") if key in self._last.meta}
        if is_ours(node):
            devices = {value(x).device for x in node.all_input_nodes if is_tensor(x)}
            require(len(devices) == 1, "its operands are on two devices")
        node.meta["val"] = evaluate(target, args, kwargs, mode=self._editor.fake_mode, autocast=autocast)
        return node

    def emit_once(self, target: Any, *args: Any) -> Node:
        """`emit`, for work that all layers share. It goes right after its inputs, unless they are written later."""
        inputs = [argument for argument in tree_leaves(args) if isinstance(argument, Node)]
        if is_written(*inputs):
            node = self.emit(target, *args)
            node.meta["written"] = True  # it may be a view of them
            return node
        if self.trains and not max(inputs).meta.get("grad_enabled", True):
            return self.emit(target, *args)
        self._reads.update(inputs)
        key = (target, repr(args))
        if key not in self._editor.shared or is_erased(self._editor.shared[key]):
            node = self._editor.shared[key] = self.emit(target, *args)
            place = max(inputs)
            while place.next.op == "placeholder" or "transformed" in place.next.meta:
                place = place.next
            if place.next is not node:
                place.append(node)
        return self._editor.shared[key]

    def stop_at(self, nodes: Iterable[Node]) -> None:
        """The match goes no further back than these, even where nothing new reads them."""
        self._reads.update(nodes)

    def cast(self, node: Any, dtype: torch.dtype) -> Any:
        """The node in this type. None stays None."""
        return node if node is None or value(node).dtype == dtype else self.emit(aten.to.dtype, node, dtype)

    def vector(self, node: Node | None) -> Node | None:
        return node if node is None or value(node).dim() == 1 else self.emit(aten.reshape.default, node, [-1])

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        """Sizes as a reshape takes them. One dynamic size that no node holds yet may be left for it to work out."""
        held = [self._editor.sizes.get(size.node.expr) if isinstance(size, torch.SymInt) else size for size in sizes]
        held = [-1 if size is None or (isinstance(size, Node) and size > self._last) else size for size in held]
        require(held.count(-1) <= 1, "its shape cannot be worked out from the graph's inputs")
        return held

    def size(self, node: Node, axis: int) -> Any:
        size = value(node).shape[axis]
        if isinstance(size, int):
            return size
        [held] = self.shape([size])
        return self.emit(aten.sym_size.int, node, axis) if held == -1 else held

    def size_op(self, op: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        return self.emit(op, a, b) if isinstance(a, Node) or isinstance(b, Node) else op(a, b)

    def item(self, node: Node, index: int) -> Node:
        return self.emit(operator.getitem, node, index)

    def items_for(self, old: Node, new: Node) -> dict[Node, Node]:
        """For two calls with the same results: each node that holds one of `old`'s, and that result of `new`."""
        if is_tensor(old):
            return {old: new}
        return {item: self.item(new, index) for index, item in results_of(old)}

    def replace(
        self,
        results: Mapping[Node, Node],
        private: Collection[Node] = (),
        shared: Refusal | None = None,
        writes: Collection[Node] = (),
    ) -> None:
        """Gives each old result's users the new one. Raises `shared` if something else reads a `private` node.

        `writes` are new nodes that stay though nothing reads them.
        """
        dying = dying_with(results)
        if shared and not dying.issuperset(private):
            raise Refusal(shared.reason, shared.advice)
        early = (user for old in results for user in old.users if user < self._last and user not in dying)
        require(next(early, None) is None, "one of its results is read before all of its operands are ready")
        require(not self._crosses_no_grad(results), "it crosses the edge of a no_grad block")
        require(not self._saves_a_written_input(), "its backward would read an input that is changed in place")
        require(not self._reads_changed_memory(results), "one of its tensors is changed in place on the way")
        require(
            not self._views_into_inference_mode(),
            "torch cannot compile a view, inside inference_mode, of a tensor from outside it",
            "enter inference_mode around the compiled call",
        )

        fitted = {old: self._fit(old, new) for old, new in results.items()}
        for old, new in fitted.items():
            old.replace_all_uses_with(new)
            self._editor.writes.hand_over(old, new)
        self._emitted = [node for node in self._emitted if node not in writes]
        self.erase(results)

    def erase_unused(self) -> None:
        erase_unused(self._editor.graph)

    def erase(self, nodes: Iterable[Node]) -> None:
        """Erases the nodes, and all that only they needed."""
        for node in sorted(dying_with(nodes), reverse=True):
            node.graph.erase_node(node)

    def _replaced(self, results: Iterable[Node]) -> Iterator[Node]:
        """The nodes between the old results and what the new ones read."""
        pending, seen = list(results), set(self._reads)
        while pending:
            yield (node := pending.pop())
            unseen = set(node.all_input_nodes) - seen
            seen |= unseen
            pending += unseen

    def _crosses_no_grad(self, results: Iterable[Node]) -> bool:
        tracked = (node for node in self._replaced(results) if "tracked" in node.meta)
        mode = self._last.meta.get("grad_enabled")
        return self._editor.cuts_gradients and any(node.meta["grad_enabled"] != mode for node in tracked)

    def _views_into_inference_mode(self) -> bool:
        return any(
            operand < start < node and all(node < end for end in start.users) and storages(node) & storages(operand)
            for start in self._editor.inference_starts
            for node in self._emitted
            for operand in node.all_input_nodes
        )

    def _saves_a_written_input(self) -> bool:
        """Whether our backward would save a graph input that is written later.

        Saving a copy would not help: Inductor drops the copy, and saves the input itself.
        """
        fused = filter(is_ours, self._emitted)
        written = (
            operand
            for node in fused
            for operand in node.all_input_nodes
            if self.trains and self.is_overwritten(operand)
        )
        return any(storages(operand) & self._editor.input_storages for operand in written)

    def is_overwritten(self, node: Node) -> bool:
        """Whether the graph writes this tensor after the place where new nodes go."""
        return self._editor.writes.between(node, self._last, self._editor.graph.output_node())

    def _reads_changed_memory(self, results: Iterable[Node]) -> bool:
        """Whether an input is written during the match. The new nodes read it at the end, so they would see that."""
        writes = self._editor.writes
        return bool(writes) and any(
            writes.between(tensor, node, self._last)
            for node in self._replaced(results)
            for tensor in (node, *node.all_input_nodes)
        )

    def _fit(self, old: Node, new: Node) -> Node:
        """Gives the new result the old one's type, and its strides too if the graph could tell the difference."""
        require(same_shape(value(old).shape, value(new).shape), "one of its operands broadcasts the others")
        new = self.cast(new, value(old).dtype)
        changed = follow_layout(old, value(new))
        if changed is not None:
            for node, result in changed.items():
                node.meta["val"] = result
            return new
        return self.laid_out_like(old, new)

    def laid_out_like(self, old: Node, new: Node) -> Node:
        order = axis_order(value(old))
        dense = self.emit(aten.contiguous.default, self.emit(aten.permute.default, new, order))
        return self.emit(aten.permute.default, dense, [order.index(axis) for axis in range(len(order))])
