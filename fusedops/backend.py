"""`torch.compile(model, backend="fusedops")`: Inductor, with our rewrite as its pre-grad pass."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from fusedops import _native, patterns
from fusedops.deferred import deferring_logits
from fusedops.internals.inductor import CustomGraphPass, compile_fx, config, reset_cuda_graphs
from fusedops.internals.patches import KernelScopes, edit_inductors_python, mend_transformers
from fusedops.internals.tracing import compiled_code, graph_break_reasons, guard_floats_as_floats, is_resumption
from fusedops.internals.weight_guards import refusing_changed_weights
from fusedops.linear_attention import advise_if_unrolled
from fusedops.options import Options
from fusedops.patterns.capture.retrace import is_broken_off
from fusedops.patterns.capture.shards import example
from fusedops.patterns.inductor import around_loss, joint
from fusedops.patterns.inductor.backward import join_activation_gradients
from fusedops.patterns.inductor.runs import form_runs
from fusedops.patterns.training.finish import FUNCTIONS
from fusedops.report import Report


@cache
def source_digest() -> str:
    """Covers the kernels, the fakes and the patterns."""
    package = Path(__file__).parent
    files = sorted({*package.rglob("*.py"), *(package / "patterns").rglob("*.py")})  # the second may be a link
    return hashlib.sha256(b"".join([_native.source_digest.encode(), *map(Path.read_bytes, files)])).hexdigest()


def _as_list(passes: Any) -> list[Any]:
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


class Pass(CustomGraphPass):
    """One of our steps at one of Inductor's hooks, after any pass that the user had set there."""

    def __init__(self, step: Callable[[Graph], None], key: str, earlier: Any) -> None:
        self.step, self.key, self.earlier = step, key, _as_list(earlier)

    def __call__(self, graph: Graph) -> None:
        for each in (*self.earlier, self.step):
            each(graph)

    def uuid(self) -> str | None:
        """None turns Inductor's cache off, as a user's pass with no key does by itself."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        return None if None in keys else " ".join([self.key, *map(repr, keys)])

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor copies and pickles its settings. The graph and the user's passes have no place in those."""
        return str, (self.uuid(),)

    def __deepcopy__(self, memo: object) -> "Pass":
        return self


class EarlyPass(Pass):
    """It runs before Inductor looks in its caches, so what the user's passes did is in the key already."""

    def uuid(self) -> str:
        return self.key


class Compilation:
    """Our steps on one graph of Dynamo's."""

    def __init__(self, root: GraphModule, options: Options) -> None:
        self.root, self.options = root, options
        self.key = f"{source_digest()} {options.families} {options.skip_padding} {options.defers_logits}"
        self.report: Report | None = None

    def rewrite(self, graph: Graph) -> None:
        if graph is self.root.graph and not self.report:  # the hook also sees the bodies of higher-order ops
            self.report = patterns.rewrite(self.root, self.options)

    def before_joint_passes(self, graph: Graph) -> None:
        misses = self.report.skipped if self.report else []
        joint.hide_softmaxes(graph, any(miss.family in ("attention", "graph") and not miss.is_limit for miss in misses))

    def after_joint_passes(self, graph: Graph) -> None:
        joint.show_softmaxes(graph)
        joint.keep_random_draws(graph)
        join_activation_gradients(graph)
        around_loss.repeat_norms(graph)
        around_loss.count_targets_first(graph)


def _form_runs_if_ours(code: str) -> str:
    """A backward is compiled later, on its first call, but under the same settings."""
    return form_runs(code) if isinstance(config.joint_custom_post_pass, Pass) else code


class Backend(KernelScopes):
    """The object behind the `fusedops` entry point."""

    __name__ = "fusedops"

    def __init__(self) -> None:
        self._warned: set[object] = set()
        self._has_fused = False
        mend_transformers()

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

        advise_if_unrolled(module.graph)
        steps = Compilation(module, options)
        for hook, kind, step in (
            ("pre_grad_custom_pass", EarlyPass, steps.rewrite),
            ("joint_custom_pre_pass", Pass, steps.before_joint_passes),
            ("joint_custom_post_pass", Pass, steps.after_joint_passes),
        ):
            settings[hook] = kind(step, steps.key, current(hook))
        # The rewrite runs before Inductor looks in its caches, so its guards and its warning hold on a warm start too.
        # The rewritten graph is then part of the key, and this dictionary, which Inductor hashes, adds our source.
        # It also says that a graph with our differentiable functions in it may be cached.
        if hasattr(config, "pre_grad_pass_timing"):
            settings["pre_grad_pass_timing"] = "early"
        keys = "unsafe_marked_cacheable_functions"
        names = [f"{function.__module__}.{function.__name__}" for function in FUNCTIONS]
        settings[keys] = current(keys) | dict.fromkeys(["fusedops", *names], steps.key)

        # The hook is not called under mode="lite". With freezing on a CPU, an older torch hands it a copy of the graph.
        has_hook = settings.get("use_pre_grad_passes", getattr(config, "use_pre_grad_passes", True))
        if not has_hook or (current("freezing") and torch.__version__ < "2.13"):
            steps.rewrite(module.graph)
            module.recompile()
        guard_floats_as_floats()
        edit_inductors_python(_form_runs_if_ours)
        inputs = [example(node) for node in module.graph.find_nodes(op="placeholder")]
        compiled = run_inductor(settings)
        if steps.report and options.families:
            self._warn_once(module, steps.report, expects_a_model)
        if steps.report and steps.report.deferrals:
            compiled = deferring_logits(compiled, steps.report.deferrals)
        return refusing_changed_weights(compiled, inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        self._warned.clear()
        self._has_fused = False
        if torch.cuda.is_initialized():
            reset_cuda_graphs()

    def _warn_once(self, module: GraphModule, report: Report, expects_a_model: bool) -> None:
        frame = compiled_code()
        broken_off = is_broken_off(module) or is_resumption(frame)
        # A piece between graph breaks often holds nothing of ours, while its neighbours do. So does a function with no
        # weights that runs beside a model, such as its loss.
        has_weights = any(isinstance(example(node), torch.nn.Parameter) for node in module.graph.nodes)
        is_side = broken_off or (not has_weights and (self._has_fused or bool(graph_break_reasons)))
        self._has_fused |= any(report.fused.values())
        message = ""
        if (reason := report.why_nothing_fused()) and (report.skipped or (expects_a_model and not is_side)):
            message = f"fusedops fused nothing in this graph, so it runs as stock Inductor's, because {reason}"
        elif report.fused["attention"] and (reason := report.why_padding_stays()):
            message = f"fusedops computes the padding in this graph, despite skip_padding, because {reason}"
        key = (message, None if broken_off else frame)
        if message and key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, stacklevel=2)


backend = Backend()
