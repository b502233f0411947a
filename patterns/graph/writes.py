"""Which memory a graph changes in place, and when."""

import operator
from bisect import bisect
from collections import defaultdict

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from fusedops.internals.dispatch import HigherOrderOperator, OpOverload, schema_of, tree_leaves
from fusedops.internals.graphs import FLEX_ATTENTION
from fusedops.patterns.graph.nodes import arguments, aten, calls, is_grouped_product, is_opaque


def storages(node: Node) -> set[StorageWeakRef]:
    tensors = (leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor))
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def share_memory(a: Tensor, b: Tensor) -> bool:
    return StorageWeakRef(a.untyped_storage()) == StorageWeakRef(b.untyped_storage())


def written_inputs(node: Node) -> list[Node]:
    """What the node may write. A higher-order op, such as a Triton kernel, may write anything that it is given."""
    if (isinstance(node.target, HigherOrderOperator) and is_opaque(node)) or node.meta.get("opaque") == "writes":
        return node.all_input_nodes
    if not isinstance(node.target, OpOverload):
        return []
    named = arguments(node)
    mutable = [named[a.name] for a in schema_of(node.target).arguments if a.alias_info and a.alias_info.is_write]
    if named.get("training") or named.get("use_input_stats"):  # batch and instance norm, whose schemas do not say so
        mutable += [named.get("running_mean"), named.get("running_var")]
    return [leaf for leaf in tree_leaves(mutable) if isinstance(leaf, Node)]


def has_dropout(node: Node) -> bool:
    named = arguments(node) if isinstance(node.target, OpOverload) else {}
    return bool(named.get("dropout_p") or (calls(node, aten.dropout) and named["train"]))


def is_pure(node: Node) -> bool:
    """Whether the node does nothing but compute its result. Dropout counts, though no two calls give the same one."""
    if is_opaque(node):
        return False
    if isinstance(node.target, OpOverload):
        random = torch.Tag.nondeterministic_seeded in node.target.tags and not has_dropout(node)
        drawn = random and arguments(node).get("dropout_p") != 0 and arguments(node).get("train") is not False
        effects = drawn or node.is_impure(impure_random=False) or bool(written_inputs(node))
        return (node.target.namespace in ("aten", "fusedops") or is_grouped_product(node)) and not effects
    return node.target is operator.getitem or node.target is FLEX_ATTENTION


def erase_unused(graph: Graph) -> None:
    """Sizes stay, as does an op whose result has a size of its own making: later edits or checks may need them."""
    for node in reversed(graph.nodes):
        if not node.users and is_pure(node) and storages(node) and not node.meta.get("unbacked_bindings"):
            graph.erase_node(node)


def possible_aliases(graph: Graph) -> list[set[StorageWeakRef]]:
    """A call that was not traced may return views of its inputs, and its fake results would not show it."""
    opaque = filter(is_opaque, graph.nodes)
    return [storages(node).union(*map(storages, node.all_input_nodes)) for node in opaque]


class Writes:
    def __init__(self, graph: Graph) -> None:
        self._writers: dict[StorageWeakRef, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for storage in {storage for target in written_inputs(node) for storage in storages(target)}:
                self._writers[storage].append(node)
        groups = possible_aliases(graph)
        for group in groups + groups[::-1]:
            self._writers |= dict.fromkeys(group, sorted({node for each in group for node in self._writers[each]}))

    def mark(self, graph: Graph) -> None:
        """Sets `meta["written"]` on each node whose result is changed after it is made."""
        output = graph.output_node()
        for node in graph.nodes:
            node.meta.pop("written", None)
            if self.between(node, node, output):
                node.meta["written"] = True

    def __bool__(self) -> bool:
        return bool(self._writers)

    def hand_over(self, old: Node, new: Node) -> None:
        """What was going to write the old result now writes the new one."""
        if "written" in old.meta:
            new.meta["written"] = True
            writers = [writer for storage in storages(old) for writer in self._writers.get(storage, [])]
            self._writers |= dict.fromkeys(storages(new), writers)

    def between(self, tensor: Node, start: Node, end: Node) -> bool:
        """Whether the tensor's memory is written after `start` and before `end`."""
        for storage in storages(tensor) if self else ():
            writers = self._writers.get(storage, [])
            following = bisect(writers, start)
            if following < len(writers) and writers[following] < end:
                return True
        return False
