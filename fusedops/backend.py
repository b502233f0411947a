"""`torch.compile(model, backend="fusedops")`: Inductor, with our rewrite as its pre-grad pass."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from fusedops import _native, patterns
from fusedops.options import Options
from fusedops.report import Report


@cache
def source_digest() -> str:
    """Covers the kernels, the fakes and the patterns."""
    package = Path(__file__).parent
    files = sorted(path for folder in (package, package / "ops", package / "patterns") for path in folder.glob("*.py"))
    return hashlib.sha256(b"".join([_native.source_digest.encode(), *map(Path.read_bytes, files)])).hexdigest()


class RewritePass(CustomGraphPass):
    """Rewrites one graph of Dynamo's, after any pass that the user had set."""

    def __init__(self, root: GraphModule, families: tuple[str, ...], earlier: Any) -> None:
        self.root, self.families = root, families
        self.earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []
        self.report: Report | None = None

    def __call__(self, graph: Graph) -> None:
        for earlier in self.earlier:
            earlier(graph)
        if graph is self.root.graph:  # the hook also sees the bodies of higher-order ops
            self.report = patterns.rewrite(self.root, self.families)

    def uuid(self) -> str:
        return f"{source_digest()} {' '.join(self.families)}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor copies and pickles its settings. The graph and the user's passes have no place in those."""
        return str, (self.uuid(),)

    def __deepcopy__(self, memo: object) -> "RewritePass":
        return self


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
        parsed = Options.parse(options, mode)
        settings = dict(parsed.inductor)

        def current(name: str) -> Any:
            return settings.get(name, getattr(config, name))

        rewrite = RewritePass(module, parsed.families, current("pre_grad_custom_pass"))
        settings["pre_grad_custom_pass"] = rewrite
        # The pass runs before Inductor looks in its caches, so its guards and its warning hold on a warm start too.
        # The rewritten graph is then part of the key, and this dictionary, which Inductor hashes, adds our source.
        if hasattr(config, "pre_grad_pass_timing"):
            settings["pre_grad_pass_timing"] = "early"
        keys = "unsafe_marked_cacheable_functions"
        settings[keys] = current(keys) | {"fusedops": rewrite.uuid()}

        compiled: Any = compile_fx(module, example_inputs, config_patches=settings)
        if rewrite.report is not None and parsed.families and not any(rewrite.report.fused.values()):
            self._warn_once(module, rewrite.report)
        return compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        self._warned.clear()
        if torch.cuda.is_initialized():
            torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()

    def _warn_once(self, module: GraphModule, report: Report) -> None:
        frame = torch._guards.TracingContext.get().traced_code[0]
        ending: Any = module.compile_subgraph_reason
        broken_off = ending.graph_break or frame.co_name.startswith("torch_dynamo_resume")
        if report.skipped:
            reason = Counter(map(str, report.skipped)).most_common(1)[0][0]
        elif broken_off:
            return  # a piece between graph breaks often holds nothing of ours, while its neighbours do
        else:
            reason = "it holds no attention, norm, rotary or linear + activation that we recognise"
        key = (reason, None if broken_off else frame)
        if key not in self._warned:
            self._warned.add(key)
            message = f"fusedops fused nothing in this graph, so it runs as stock Inductor's, because {reason}"
            warnings.warn(message, stacklevel=2)


backend = Backend()
