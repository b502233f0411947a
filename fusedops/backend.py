"""`torch.compile(model, backend="fusedops")`: Inductor, with our rewrite as its pre-grad pass."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config as partitioner
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from fusedops import _native, patterns
from fusedops.options import Options
from fusedops.patterns.retrace import is_broken_off
from fusedops.patterns.training import FUNCTIONS
from fusedops.report import Report


@cache
def source_digest() -> str:
    """Covers the kernels, the fakes and the patterns."""
    package = Path(__file__).parent
    files = sorted({*package.rglob("*.py"), *(package / "patterns").rglob("*.py")})  # the second may be a link
    return hashlib.sha256(b"".join([_native.source_digest.encode(), *map(Path.read_bytes, files)])).hexdigest()


def _as_list(passes: Any) -> list[Any]:
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


class RewritePass(CustomGraphPass):
    """Rewrites one graph of Dynamo's, after any pass that the user had set."""

    def __init__(self, root: GraphModule, options: Options, earlier: Any) -> None:
        self.root, self.options = root, options
        self.earlier = _as_list(earlier)
        self.report: Report | None = None

    def __call__(self, graph: Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        if graph is self.root.graph:  # the hook also sees the bodies of higher-order ops
            self.report = patterns.rewrite(self.root, self.options)

    def uuid(self) -> str:
        return f"{source_digest()} {self.options.families} {self.options.skip_padding}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor copies and pickles its settings. The graph and the user's passes have no place in those."""
        return str, (self.uuid(),)

    def __deepcopy__(self, memo: object) -> "RewritePass":
        return self


class KeepSeeds(CustomGraphPass):
    """Under a memory budget the backward would draw dropout's seeds again, and so get other masks."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = _as_list(earlier)

    def __call__(self, graph: Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        for node in graph.nodes:
            if str(node.target).startswith(("prims.inductor_seeds", "aten.randint")):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def uuid(self) -> str | None:
        return None if self.earlier else source_digest()


class Backend:
    """The object behind the `fusedops` entry point."""

    __name__ = "fusedops"

    def __init__(self) -> None:
        self._warned: set[object] = set()

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        def run_inductor(settings: dict[str, Any]) -> Any:
            return compile_fx(module, example_inputs, config_patches=settings)

        return self.compile(module, Options.parse(options, mode), run_inductor)

    def compile(
        self,
        module: GraphModule,
        options: Options,
        run_inductor: Callable[[dict[str, Any]], Any],
        expects_a_model: bool = True,
    ) -> Callable[..., Any]:
        """Calls `run_inductor` with settings that add our pass."""
        settings = dict(options.inductor)

        def current(name: str) -> Any:
            return settings.get(name, getattr(config, name))

        rewrite = RewritePass(module, options, current("pre_grad_custom_pass"))
        settings["pre_grad_custom_pass"] = rewrite
        # The pass runs before Inductor looks in its caches, so its guards and its warning hold on a warm start too.
        # The rewritten graph is then part of the key, and this dictionary, which Inductor hashes, adds our source.
        # It also says that a graph with our differentiable functions in it may be cached.
        if hasattr(config, "pre_grad_pass_timing"):
            settings["pre_grad_pass_timing"] = "early"
        keys = "unsafe_marked_cacheable_functions"
        names = [f"{function.__module__}.{function.__name__}" for function in FUNCTIONS]
        settings[keys] = current(keys) | dict.fromkeys(["fusedops", *names], rewrite.uuid())

        if partitioner.activation_memory_budget < 1 or partitioner.aggressive_recomputation:
            settings["joint_custom_post_pass"] = KeepSeeds(current("joint_custom_post_pass"))

        if not settings.get("use_pre_grad_passes", getattr(config, "use_pre_grad_passes", True)):  # as in mode="lite"
            rewrite.report = patterns.rewrite(module, options)
            module.recompile()
        compiled = run_inductor(settings)
        if rewrite.report and options.families:
            self._warn_once(module, rewrite.report, expects_a_model)
        return compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        self._warned.clear()
        if torch.cuda.is_initialized():
            torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()

    def _warn_once(self, module: GraphModule, report: Report, expects_a_model: bool) -> None:
        frame = torch._guards.TracingContext.get().traced_code[0]
        broken_off = is_broken_off(module) or frame.co_name.startswith("torch_dynamo_resume")
        message = ""
        # A piece between graph breaks often holds nothing of ours, while its neighbours do.
        if (reason := report.why_nothing_fused()) and (report.skipped or (expects_a_model and not broken_off)):
            message = f"fusedops fused nothing in this graph, so it runs as stock Inductor's, because {reason}"
        elif report.fused["attention"] and (reason := report.why_padding_stays()):
            message = f"fusedops computes the padding in this graph, despite skip_padding, because {reason}"
        key = (message, None if broken_off else frame)
        if message and key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=2)


backend = Backend()
