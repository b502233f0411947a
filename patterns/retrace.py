"""From Dynamo's graph of Python calls to pre-dispatch ATen, where each operation has one spelling, and back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx, track_tensor_tree
from torch.utils._pytree import tree_leaves

from fusedops.patterns.fast_paths import SPELLED_OUT
from fusedops.patterns.refusal import require

TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
AUTOCAST_CALLS = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)
KEPT_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
MODES = ("autocast", "grad_enabled")


def _source(name: str) -> None:
    """Stands in the ATen graph for the node of this name in Dynamo's."""


def _types(result: Any) -> list[torch.dtype]:
    return [leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


class _Recorder(Interpreter):
    """Runs Dynamo's graph under `make_fx`, and copies over as they are the calls that tracing would lose."""

    def __init__(self, module: GraphModule, inputs: dict[Node, Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.inputs = inputs
        self.tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        self.copies: dict[Node, Node] = {}

    def run_node(self, n: Node) -> Any:
        if n in self.inputs:
            return self.inputs[n]
        if n.op in ("placeholder", "get_attr"):
            self.copies[n] = self.tracer.graph.call_function(_source, (n.name,))
            return n.meta.get("example_value")

        last = self.tracer.graph._root.prev
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        modes = {"autocast": autocast, "grad_enabled": torch.is_grad_enabled()}
        if isinstance(n.target, HigherOrderOperator):
            result = n.meta.get("example_value")
            track_tensor_tree(result, self.tracer.proxy(self._copy(n)), constant=None, tracer=self.tracer)
        else:
            # Tracing would record an autocast region without entering it, and every type inside would be wrong.
            with torch._C.DisableTorchFunction() if n.target in AUTOCAST_CALLS else nullcontext():
                result = super().run_node(n)
            require(_types(result) == _types(n.meta.get("example_value", result)), "tracing it again gave other types")
            # A call that left no trace, and gave no tensor or size, was made for its effect: inference_mode, for one.
            gave_data = any(isinstance(leaf, (*TRACED, int, float)) for leaf in tree_leaves(result))
            if self.tracer.graph._root.prev is last and n.op != "output" and not (gave_data and n.all_input_nodes):
                self.copies[n] = self._copy(n)

        while last.next is not self.tracer.graph._root:
            last = last.next
            last.meta |= {key: n.meta[key] for key in KEPT_META if key in n.meta} | modes
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return SPELLED_OUT.get(target, target)(*args, **kwargs)

    def _copy(self, node: Node) -> Node:
        def traced(argument: Node) -> Any:
            if argument in self.copies:
                return self.copies[argument]
            unwrapped = torch.fx.node.map_aggregate(self.env[argument], self.tracer.unwrap_proxy)
            return self.tracer.create_arg(unwrapped)

        copy = self.tracer.graph.create_node(node.op, node.target, *map_arg((node.args, node.kwargs), traced))
        copy.meta = dict(node.meta)
        return copy


class Retraced:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        _require_plain_inference(module.graph)
        sources = [node for node in module.graph.nodes if node.op in ("placeholder", "get_attr")]
        self.inputs = [node for node in sources if isinstance(node.meta.get("example_value"), TRACED)]
        values = [node.meta["example_value"] for node in self.inputs]

        def run(*traced: Any) -> Any:
            return _Recorder(module, dict(zip(self.inputs, traced, strict=True))).run()

        # The graph may switch gradients or autocast, and leave them so.
        keep_gradients, keep_autocast = (
            torch.set_grad_enabled(torch.is_grad_enabled()),
            torch._C._PreserveDispatchKeyGuard(),
        )
        with keep_gradients, keep_autocast, _fake_mode(module.graph), enable_python_dispatcher():
            self.aten: GraphModule = make_fx(run, pre_dispatch=True)(*values)
        self._spell_out_constants()
        self.modules = [self.aten]
        self.is_broken_off: bool = module.compile_subgraph_reason.graph_break  # type: ignore[union-attr, assignment]

    def put_back(self) -> None:
        """Dynamo's own placeholders stay, since they carry which inputs are static for CUDA graphs."""
        graph, aten = self.module.graph, self.aten.graph
        by_name = {node.name: node for node in graph.nodes}
        mapping = dict(zip(aten.find_nodes(op="placeholder"), self.inputs, strict=True))
        mapping |= {node: by_name[node.args[0]] for node in aten.find_nodes(op="call_function", target=_source)}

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

    def _spell_out_constants(self) -> None:
        """Tracing turns `torch.tensor(...)` into an attribute, whose values Inductor's cache key would not cover."""
        graph = self.aten.graph
        for attribute in graph.find_nodes(op="get_attr"):
            constant = getattr(self.aten, attribute.target)
            for user in list(attribute.users):
                lifted = user.target is torch.ops.aten.lift_fresh_copy.default and type(constant) is Tensor
                require(lifted, "it holds a constant that cannot be carried over")
                user.kwargs = {"dtype": constant.dtype, "device": constant.device}
                with torch._subclasses.fake_tensor.unset_fake_temporarily():
                    if constant.numel() > 1:
                        user.target, user.args = torch.tensor, (constant.tolist(),)
                    else:
                        fill = constant.item() if constant.numel() else 0
                        user.target, user.args = torch.ops.aten.full.default, (list(constant.shape), fill)
            graph.erase_node(attribute)


def _example_tensors(graph: Graph) -> list[tuple[Node, Tensor]]:
    leaves = ((node, leaf) for node in graph.nodes for leaf in tree_leaves(node.meta.get("example_value")))
    return [(node, leaf) for node, leaf in leaves if isinstance(leaf, Tensor)]


def _require_plain_inference(graph: Graph) -> None:
    for node, tensor in _example_tensors(graph):
        require(
            tensor.grad_fn is None or node.op == "placeholder",
            "it needs a gradient, and our ops have no backward yet",
            "for inference, call the model under torch.no_grad() or torch.inference_mode()",
        )
        require_plain_tensor(tensor)


def require_plain_tensor(tensor: Tensor) -> None:
    plain = isinstance(tensor, FakeTensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    require(plain and tensor.layout == torch.strided, "it uses a tensor subclass, a sparse layout or torch.func")


@contextmanager
def _fake_mode(graph: Graph) -> Iterator[None]:
    """The mode of Dynamo's example values. The backend was given another, which torch 2.10 must not find meanwhile."""
    context = torch._guards.TracingContext.get()
    modes = [tensor.fake_mode for _, tensor in _example_tensors(graph) if isinstance(tensor, FakeTensor)]
    backends: Any = context.fake_mode
    context.fake_mode = mode = modes[0] if modes else backends
    try:
        with mode:
            yield
    finally:
        context.fake_mode = backends
