"""From Dynamo's graph of Python calls to pre-dispatch ATen, where each operation has one spelling, and back."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fusedops.internals.dispatch import keeping_dispatch_keys, tree_leaves
from fusedops.internals.tracing import (
    enable_python_dispatcher,
    maybe_get_fake_mode,
    no_saved_tensor_hooks,
    returns_to_the_user,
    tracing_under,
    unset_fake_temporarily,
)
from fusedops.patterns.capture.blocks import CHECKPOINT, can_open, close_blocks
from fusedops.patterns.capture.foreign import has_foreign, is_wrapped, name_of, transforms
from fusedops.patterns.capture.recorder import TRACED, Recorder, source, tensors_of
from fusedops.patterns.capture.shards import example
from fusedops.patterns.capture.wrapped import OpenedLinears
from fusedops.patterns.graph.nodes import trains
from fusedops.refusal import require

# These act on a tensor's place in autograd's graph, which the rewrite does not keep.
AUTOGRAD_CALLS = ("register_hook", "retain_grad", "requires_grad_", "backward", torch.autograd.grad)


class Retraced:
    def __init__(self, module: GraphModule, opens_blocks: bool = False) -> None:
        self.module = module
        calls: Any = module.graph.find_nodes(op="call_function", target=CHECKPOINT) if opens_blocks else []
        blocks = {call: body for call in calls if can_open(body := getattr(module, call.args[0].target))}
        for each in (module, *blocks.values()):
            _require_plain(each.graph)
        sources = [node for node in module.graph.nodes if node.op in ("placeholder", "get_attr")]
        self.inputs = [node for node in sources if isinstance(example(node), TRACED) and not has_foreign(example(node))]
        values = [example(node) for node in self.inputs]
        recorders: list[Recorder] = []

        def run(*traced: Any) -> Any:
            recorders.append(Recorder(module, dict(zip(self.inputs, traced, strict=True)), blocks, linears))
            return recorders[0].run()

        # The graph may switch gradients or autocast, and leave them so.
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),
            keeping_dispatch_keys(),
            tracing_under(_fake_mode(module.graph)),
            enable_python_dispatcher(),
            no_saved_tensor_hooks(),
        ):
            linears = OpenedLinears(module.graph)
            self.aten: GraphModule = make_fx(run, pre_dispatch=True)(*values)
        if recorders[0].outputs is not None:
            self.aten.graph.output_node().args = (recorders[0].outputs,)
        for node, value in zip(self.aten.graph.find_nodes(op="placeholder"), values, strict=True):
            node.meta["grad_enabled"] = torch.is_grad_enabled()
            if isinstance(value, Tensor) and value.requires_grad:
                node.meta["requires_grad"] = True
                if isinstance(value, torch.nn.Parameter):
                    node.meta["parameter"] = True
        self._spell_out_constants()
        self.checkpoints = list(self._checkpoints())
        self.modules: list[GraphModule] = [self.aten, *(each for body in self.checkpoints for each in body.modules)]
        self.trains = trains(self.aten.graph)
        self.is_broken_off = is_broken_off(module)

    def _checkpoints(self) -> Iterator["Retraced"]:
        """Each block that stays closed is rewritten by itself, so that nothing more is saved across its edge."""
        calls = self.aten.graph.find_nodes(op="call_function", target=CHECKPOINT)
        names = {node.name: node.target for node in self.module.graph.find_nodes(op="get_attr")}
        for name, call in {names[call.args[0].args[0]]: call for call in calls}.items():
            with ExitStack() as modes:
                modes.enter_context(torch.set_grad_enabled(call.meta["grad_enabled"]))
                for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
                    dtype = call.meta["autocast"].get(device)
                    modes.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
                body = Retraced(getattr(self.module, name))
            yield body

    def input_places(self) -> dict[Node, int]:
        """Each placeholder's place among the arguments of Dynamo's graph."""
        places = {node: place for place, node in enumerate(self.module.graph.find_nodes(op="placeholder"))}
        pairs = zip(self.aten.graph.find_nodes(op="placeholder"), self.inputs, strict=True)
        return {ours: places[theirs] for ours, theirs in pairs if theirs in places}

    def put_back(self) -> None:
        """Dynamo's own placeholders stay, since they carry which inputs are static for CUDA graphs."""
        for body in self.checkpoints:
            body.put_back()
            body.module.recompile()
        graph, aten = self.module.graph, self.aten.graph
        by_name = {node.name: node for node in graph.nodes}
        mapping = dict(zip(aten.find_nodes(op="placeholder"), self.inputs, strict=True))
        mapping |= {node: by_name[node.args[0]] for node in aten.find_nodes(op="call_function", target=source)}

        output = graph.output_node()
        with graph.inserting_before(output):
            output.args = (tuple(tree_leaves(graph.graph_copy(aten, mapping))),)
        for node in reversed(by_name.values()):
            if node.op.startswith("call_"):
                graph.erase_node(node)
        for node in graph.nodes:
            node.meta.pop("mutation_region_id", None)
            if "val" in node.meta:
                node.meta.setdefault("example_value", node.meta["val"])
        close_blocks(self.module)

    def _spell_out_constants(self) -> None:
        """Tracing turns `torch.tensor(...)` into an attribute, whose values Inductor's cache key would not cover."""
        graph = self.aten.graph
        for attribute in graph.find_nodes(op="get_attr"):
            constant = getattr(self.aten, attribute.target)
            for user in list(attribute.users):
                lifted = user.target is torch.ops.aten.lift_fresh_copy.default and type(constant) is Tensor
                require(lifted, "it holds a constant that cannot be carried over", at=user)
                user.kwargs = {"dtype": constant.dtype, "device": constant.device}
                with unset_fake_temporarily():
                    if constant.numel() > 1:
                        user.target, user.args = torch.tensor, (constant.tolist(),)
                    else:
                        fill = constant.item() if constant.numel() else 0
                        user.target, user.args = torch.ops.aten.full.default, (list(constant.shape), fill)
            graph.erase_node(attribute)


def is_broken_off(module: GraphModule) -> bool:
    """Whether more of the model follows. DDP cuts a graph into pieces, which carry no reason for their end."""
    ending: Any = getattr(module, "compile_subgraph_reason", None)
    return ending is None or ending.graph_break or not returns_to_the_user()


def _require_plain(graph: Graph) -> None:
    transformed = {node for region in transforms(graph) for node in region}
    streams: dict[Any, Node] = {}
    for node in graph.nodes:
        if node in transformed:
            continue
        advice = "move that out of the compiled code"
        require(
            node.op == "placeholder" or node.target not in AUTOGRAD_CALLS, f"it calls {name_of(node)}", advice, node
        )
        tensors = tensors_of(example(node))
        require(not any(map(is_wrapped, tensors)), "a tensor of torch.func's is used outside its transform", at=node)
        if tensors and node.op.startswith("call_"):
            streams.setdefault(node.meta.get("custom", {}).get("stream"), node)
    # A match moves work from one place in the graph to another, and so would past the waits between streams.
    advice = "compile each stream's work by itself"
    require(len(streams) <= 1, "it runs on more than one CUDA stream", advice, max(streams.values(), default=None))


def _fake_mode(graph: Graph) -> Any:
    """That of Dynamo's example values. The backend was given another."""
    modes = (maybe_get_fake_mode(tensor) for node in graph.nodes for tensor in tensors_of(example(node)))
    return next(filter(None, modes), None)
