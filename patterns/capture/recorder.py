"""Runs Dynamo's graph under `make_fx`, and copies over as they are the calls that tracing would lose."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode, track_tensor_tree

from fusedops.internals.dispatch import HigherOrderOperator, no_torch_function, tree_leaves, tree_map_only
from fusedops.internals.graphs import AUTOCAST_CALLS, FLEX_ATTENTION, end_of
from fusedops.ops.sharding import has_shards
from fusedops.patterns.capture.blocks import enter_block, leave_block
from fusedops.patterns.capture.fast_paths import SPELLED_OUT
from fusedops.patterns.capture.flex import SPELLED, spell_out
from fusedops.patterns.capture.foreign import effect_of, has_foreign, transforms, writes
from fusedops.patterns.capture.shards import Shards, example
from fusedops.patterns.capture.vmapped import ScalarVmap
from fusedops.patterns.capture.wrapped import QUANTISED, OpenedLinears, has_quantised_weight
from fusedops.patterns.graph.nodes import KEPT_META
from fusedops.refusal import NoMatch, Refusal, require

TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def source(name: str) -> None:
    """Stands in the ATen graph for the node of this name in Dynamo's."""


def tensors_of(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _types(result: Any) -> list[torch.dtype]:
    return [tensor.dtype for tensor in tensors_of(result)]


def _has_own_backward(node: Node) -> bool:
    """A Python function that Dynamo did not look into may hold an autograd.Function, which tracing would unwrap."""
    if not isinstance(node.target, FunctionType) or node.target.__module__ == "torch.nn.functional":
        return False
    seen = {x.grad_fn for each in node.all_input_nodes for x in tensors_of(example(each))}
    pending = [x.grad_fn for x in tensors_of(example(node))]
    while pending:
        step = pending.pop()
        if step is not None and step not in seen:
            if isinstance(step, BackwardCFunction):
                return True
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return False


class Recorder(Interpreter):
    def __init__(
        self, module: GraphModule, inputs: dict[Node, Any], blocks: Mapping[Node, GraphModule], linears: OpenedLinears
    ) -> None:
        """`blocks` has the body of each checkpoint that is to be opened."""
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.inputs, self.blocks, self.linears = inputs, blocks, linears
        self.tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.copies: dict[Node, Node] = {}
        self.shards = Shards(self)
        self.outputs: Any = None  # set where they hold a foreign tensor, which cannot pass through `make_fx`
        self.vmaps: dict[Node, ScalarVmap] = {}
        self.transformed: dict[Node, str] = {}  # the nodes of the other transforms, with their effects
        for region in transforms(module.graph):
            if vmap := ScalarVmap.of(region):
                self.vmaps |= dict.fromkeys(region, vmap)
            else:
                self.transformed |= dict.fromkeys(region, effect_of(region))

    def run_node(self, n: Node) -> Any:
        try:
            return self._record(n)
        except Refusal as refusal:
            raise Refusal(refusal.reason, refusal.advice, refusal.at or n) from None

    def _record(self, n: Node) -> Any:
        if n in self.inputs:
            return self.inputs[n]
        if n.op in ("placeholder", "get_attr"):
            self.copies[n] = self.tracer.graph.call_function(source, (n.name,))
            self.linears.take_apart(self, n)
            return example(n)

        last = end_of(self.tracer.graph).prev
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        modes: dict[str, Any] = {"autocast": autocast, "grad_enabled": torch.is_grad_enabled()}
        if any(x.requires_grad for x in tensors_of([self.env[each] for each in n.all_input_nodes])):
            modes["tracked"] = True
        if has_quantised_weight(n):
            modes[QUANTISED] = True
        examples = [example(each) for each in (n, *n.all_input_nodes) if each not in self.vmaps]
        if n.op == "output" and has_foreign(examples):
            self.outputs = map_arg(n.args[0], self.copy_of)
            result = None
        elif n in self.blocks:
            result = self._record_block(n)
        elif n in self.transformed:
            modes["transformed"] = True
            result = self.carry_over(n, self.transformed[n])
        elif n in self.vmaps and self.vmaps[n].takes(n):
            result = self.vmaps[n].run(n, self.fetch_args_kwargs_from_env(n)[0])
        elif n in self.linears and not autocast and not (modes.get("tracked") and torch.is_grad_enabled()):
            result = self.linears.record(self, n)
        elif has_foreign(examples) and not _has_own_backward(n):
            require(not writes(n), "it writes a DTensor, a sparse tensor or another subclass in place")
            result = self.shards.run(n) if has_shards(tensors_of(examples)) else self.carry_over(n)
        elif n.target is FLEX_ATTENTION:
            result = self._record_flex(n)
        elif isinstance(n.target, HigherOrderOperator) or _has_own_backward(n):
            result = self.carry_over(n, "writes")
        else:
            # Tracing would record an autocast region without entering it, and every type inside would be wrong.
            with no_torch_function() if n.target in AUTOCAST_CALLS else nullcontext():
                result = super().run_node(n)
            require(_types(result) == _types(n.meta.get("example_value", result)), "tracing it again gave other types")
            # A call that left no trace, and gave no tensor or size, was made for its effect: inference_mode, for one.
            gave_data = any(isinstance(leaf, (*TRACED, int, float)) for leaf in tree_leaves(result))
            if end_of(self.tracer.graph).prev is last and n.op != "output" and not (gave_data and n.all_input_nodes):
                self.copies[n] = self._copy(n)

        while last.next is not end_of(self.tracer.graph):
            last = last.next
            if n not in self.blocks or "autocast" not in last.meta:  # a block's own nodes have theirs
                last.meta |= {key: n.meta[key] for key in KEPT_META if key in n.meta} | modes
        return result

    def _record_block(self, call: Node) -> Any:
        graph, (attribute, *operands) = self.blocks[call].graph, call.args
        self.tracer.graph.call_function(enter_block, (attribute.target,), call.kwargs)  # type: ignore[union-attr]
        for inner, outer in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
            self.env[inner] = self.map_nodes_to_values(outer, call)
            self.copies.pop(inner, None)
            if isinstance(outer, Node) and outer in self.copies:
                self.copies[inner] = self.copies[outer]
        for node in graph.nodes:
            if node.op.startswith("call_"):
                self.env[node] = self.run_node(node)
        results = self.map_nodes_to_values(graph.output_node().args[0], call)
        require(not has_foreign(results), "a checkpointed block returns a tensor subclass")
        results = tree_map_only(Tensor, self._mark_edge, results)
        self.tracer.graph.call_function(leave_block)
        return results

    def _mark_edge(self, result: Tensor) -> Tensor:
        alias = torch.ops.aten.alias.default(result)
        self.traced(alias).meta["edge"] = True
        return alias

    def _record_flex(self, node: Node) -> Any:
        """It writes nothing, and its results are its own."""
        spelled = {}
        with suppress(NoMatch):
            module: Any = self.module
            spelled[SPELLED] = self.traced(spell_out(module, node, self.fetch_args_kwargs_from_env(node)[0]))
        copy = self._copy(node)
        copy.kwargs = {**copy.kwargs, **spelled}
        self.track(example(node), copy)
        return example(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return SPELLED_OUT.get(target, target)(*args, **kwargs)

    def carry_over(self, node: Node, effect: str = "views") -> Any:
        """`effect` is the worst that the call may do to its operands: return views of them, or write them."""
        copy, result = self._copy(node), example(node)
        copy.meta["opaque"] = effect
        if has_foreign(result) or not any(isinstance(leaf, TRACED) for leaf in tree_leaves(result)):
            self.copies[node] = copy
        else:
            self.track(result, copy)
        return result

    def track(self, result: Any, node: Node) -> None:
        track_tensor_tree(result, self.tracer.proxy(node), constant=None, tracer=self.tracer)

    def traced(self, result: Any) -> Any:
        return self.tracer.create_arg(torch.fx.node.map_aggregate(result, self.tracer.unwrap_proxy))

    def copy_of(self, node: Node) -> Any:
        if node in self.shards.computed and node not in self.copies:
            self.copies[node] = self.shards.joined(node)
        return self.copies[node] if node in self.copies else self.traced(self.env[node])

    def _copy(self, node: Node) -> Node:
        copy = self.tracer.graph.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), self.copy_of))
        copy.meta = dict(node.meta)
        return copy
