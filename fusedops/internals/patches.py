"""The nine changes that we make to other libraries."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import torch

_WRAPPER: Any = torch._TorchCompileInductorWrapper
stock_backend_call = _WRAPPER.__call__


def replace_default_backend(call: Callable[..., Any] | None) -> None:
    """`torch.compile` then reaches `call(wrapper, graph, inputs)` instead of Inductor. None undoes that.

    A global pass in Inductor's settings would not do: from torch 2.13 those belong to one thread, and the user's next
    assignment would replace it.
    """
    _WRAPPER.__call__ = call or stock_backend_call
    _WRAPPER._dynamo_backend_init = call and staticmethod(mend_transformers)


def mend_transformers() -> None:
    _allow_kernel_scopes_in_checkpoints()
    _tell_compiling_from_exporting()


def _tell_compiling_from_exporting() -> None:
    """In torch 2.10 and 2.11, and no longer in 2.13, Dynamo says that every compile is an export.

    transformers then passes over flash-linear-attention and its like, for a Python loop that Dynamo unrolls.
    """
    hub: Any = sys.modules.get("transformers.integrations.hub_kernels")
    if hasattr(hub, "is_torchdynamo_exporting") and torch.__version__ < "2.13":
        hub.is_torchdynamo_exporting = _is_exporting


def _is_exporting() -> bool:
    return torch.compiler._is_exporting_flag


def _allow_kernel_scopes_in_checkpoints() -> None:
    """From transformers 5.27 each attention sets a variable of the `kernels` package, and puts it back as it returns.

    Dynamo takes that for a side effect, which it refuses in a checkpoint, and so runs every checkpointed layer eagerly.
    """
    if scope := getattr(sys.modules.get("kernels._internals.layer.layer"), "CompileableContextVar", None):
        _allow_side_effects(scope)


class KernelScopes:
    """A base for a backend. From torch 2.16 each `torch.compile` calls this hook, so a later import is patched too."""

    _dynamo_backend_init = staticmethod(mend_transformers)


@cache
def _allow_side_effects(scope: Any) -> None:
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked

    def allowed(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: unchecked(method, *args)

    scope.set, scope.reset = allowed(scope.set), allowed(scope.reset)


@cache
def warn_while_tracing(applies: Callable[[], bool]) -> None:
    """transformers' `warning_once` and `info_once` break the graph, even when they have nothing more to say.

    In each compile where `applies` says so, they speak as they are traced. Dynamo's own setting would silence them.
    """
    from torch._dynamo.variables.constant import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    stock: Any = LoggingLoggerVariable.call_method

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_known = not kwargs and all(each.is_python_constant() for each in args)
        if name not in ("warning_once", "info_once") or not is_known or not applies():
            return stock(logger, tx, name, args, kwargs)
        getattr(logger.value, name)(*(each.as_python_constant() for each in args))
        return ConstantVariable.create(None)

    LoggingLoggerVariable.call_method = call_method  # type: ignore[method-assign, assignment]


def mend_inductor() -> None:
    if "torch._inductor.lowering" in sys.modules:
        ir = sys.modules["torch._inductor.ir"]
        _shorten_text(ir.FallbackKernel)
        _order_data_dependent_strides(ir.FlexibleLayout)


@cache
def _order_data_dependent_strides(layout: Any) -> None:
    """From torch 2.13 Inductor raises when it sorts strides that depend on the data, though any order would be right.

    It sorts those of whatever passes for channels last, as the packed rows of a single head do.
    """
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    stock = layout.same_ordered

    def guessed(stride: Any) -> Any:
        return stride if isinstance(stride, int) else stride.subs(dict.fromkeys(free_unbacked_symbols(stride), 64))

    layout.same_ordered = staticmethod(lambda sizes, strides: stock(sizes, [*map(guessed, strides)]))


@cache
def _shorten_text(kind: Any) -> None:
    """Inductor's text for a call spells out its inputs, and theirs, so along a chain of our ops it doubles each layer.

    Before torch 2.13 it makes that text, wanted or not, at each op with no lowering, and a deep model never compiles.
    """
    in_full = kind.__str__

    def describe(call: Any) -> str:
        if getattr(call.op_overload, "namespace", "") != "fusedops":
            return in_full(call)
        return f"{call.op_overload}({', '.join(each.get_name() for each in call.inputs)})"

    kind.__str__ = kind.__repr__ = describe


@cache
def edit_inductors_python(edit: Callable[[str], str]) -> None:
    """`edit` gets the module that calls a graph's kernels, before Inductor caches it. No hook comes so late.

    The C++ that AOTInductor makes comes from a subclass, and is left alone.
    """
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.virtualized import V

    generate = PythonWrapperCodegen.generate

    def generate_and_edit(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        module, kernels = generate(wrapper, *args, **kwargs)
        if type(wrapper) is PythonWrapperCodegen and {*V.graph.device_types} <= {"cpu", "cuda"}:
            module.value = edit(module.value)
        return module, kernels

    PythonWrapperCodegen.generate = generate_and_edit  # type: ignore[method-assign, assignment]


@cache
def replace_decoding_loop(loop: Callable[..., Any]) -> None:
    """`generate` then calls `loop(stock, model, input_ids, **rest)` for greedy search and sampling.

    Its public hook, `custom_generate`, drops the streamer and the tokenizer, takes beam search too, and has to be
    passed down through each model's own `generate`.
    """
    from transformers import GenerationMixin

    stock: Any = GenerationMixin._sample

    @wraps(stock)
    def sample(*args: Any, **kwargs: Any) -> Any:
        return loop(stock, *args, **kwargs)

    GenerationMixin._sample = sample  # type: ignore[method-assign]


def stand_ins_for(package: str, module: object) -> Iterator[tuple[str, Any]]:
    """A module's functions that transformers runs in plain PyTorch for want of this package, by that one's names."""
    for each in vars(module).values() if module else ():
        # The `kernels` package makes a module of it, whose forward holds it.
        holders = _cells_of(type(each).forward).values() if isinstance(each, torch.nn.Module) else ()
        for function in filter(inspect.isfunction, [each, *(cell.cell_contents for cell in holders)]):
            cells = _cells_of(function)
            if cells.keys() >= {"package", "func_name", "implementation", "is_new_implementation"}:
                found = {name: cell.cell_contents for name, cell in cells.items()}
                if found["package"] == package and not found["is_new_implementation"]:
                    yield found["func_name"], function


def keep_from_tracing(stand_in: Any, applies: Callable[[], bool]) -> None:
    """In each compile where `applies` says so. Others still trace it, so that they need no graph break."""
    cell = _cells_of(stand_in)["implementation"]
    plain = cell.cell_contents
    if plain.__module__ == __name__:
        return
    untraced = torch.compiler.disable(plain)

    def run(*args: Any, **kwargs: Any) -> Any:
        return (plain if torch.compiler.is_compiling() and not applies() else untraced)(*args, **kwargs)

    cell.cell_contents = run


def _cells_of(function: Any) -> dict[str, Any]:
    cells = getattr(function, "__closure__", None)
    return dict(zip(function.__code__.co_freevars, cells, strict=True)) if cells else {}
