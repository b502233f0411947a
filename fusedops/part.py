"""A part: a module whose `forward` `optimize` has replaced, on that one object."""

import copy
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial, update_wrapper
from typing import Any, ClassVar
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from fusedops.compiler import compile_function
from fusedops.decoding.decoder import Decoder
from fusedops.input_gradients import make_hooks_traceable
from fusedops.internals.dispatch import is_inside_torch_func, is_view
from fusedops.internals.huggingface import OWN_HEAD, UNHOOKED_FORWARD
from fusedops.internals.modules import REPLICATE
from fusedops.options import Options

ARGUMENTS = r"L\['(kw)?args'\]"

_feeds_another = ContextVar("feeds_another", default=False)  # inside `generate`, or inside another part


def _forward(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class Part:
    # By the module's id. A part lives as long as something can call it, and keeps its module alive.
    _all: ClassVar["WeakValueDictionary[int, Part]"] = WeakValueDictionary()

    def __init__(self, module: nn.Module, options: Options) -> None:
        self.module, self.options, self.name = module, options, type(module).__name__
        self.is_active = True
        self.overrides: list[Override] = []

    @classmethod
    def of(cls, module: nn.Module) -> "Part | None":
        return cls._all.get(id(module))

    def install(self) -> None:
        """accelerate's hooks stay outside, since they come and go, and take what was above them along."""
        module = self.module
        self.overrides = [Forward(self, UNHOOKED_FORWARD if UNHOOKED_FORWARD in vars(module) else "forward")]
        self.overrides += [GetState(self, "__getstate__"), Replicate(self, REPLICATE)]
        self.overrides += [Generate(self, "generate")] if hasattr(type(module), "generate") else []
        vars(module).update({each.name: each for each in self.overrides})
        self._all[id(module)] = self

    def is_installed(self) -> bool:
        """Also under wrappers that were put around it since."""
        forward: Any = self.overrides[0]
        places = (vars(self.module).get(name) for name in ("forward", UNHOOKED_FORWARD))
        return any(each and inspect.unwrap(each, stop=lambda inner: inner is forward) is forward for each in places)

    def remove(self) -> None:
        """Where someone else has wrapped an override since, it stays, and only passes calls on."""
        self.is_active = False
        del self._all[id(self.module)]
        self.uninstall_from(vars(self.module))
        for cached in ("forward", "feeding_forward", "decoder"):
            vars(self).pop(cached, None)

    def uninstall_from(self, attributes: dict[str, Any]) -> None:
        for name, each in list(attributes.items()):
            if isinstance(each, Override) and each.part is self:
                if each.was_in_class and name == each.name:
                    del attributes[name]
                else:
                    attributes[name] = each.plain

    @cached_property
    def forward(self) -> Callable[..., Any]:
        return self._compile(self.options)

    @cached_property
    def feeding_forward(self) -> Callable[..., Any]:
        options = self.options.for_a_feeder()
        return self.forward if options == self.options else self._compile(options)

    def _compile(self, options: Options) -> Callable[..., Any]:
        module: Any = ref(self.module)
        return compile_function(_forward, self.name, options, ARGUMENTS, prepare=lambda: make_hooks_traceable(module()))

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.name, self.options)


class Override:
    """Stands among a module's attributes in place of a method, and has that method's signature."""

    __slots__ = ("__dict__", "name", "part", "plain", "was_in_class")  # a wrapper around it copies `__dict__`

    def __init__(self, part: Part, name: str) -> None:
        plain = getattr(part.module, name)
        update_wrapper(self, plain, updated=())  # type: ignore[arg-type]
        self.part, self.name, self.plain = part, name, plain
        self.was_in_class = name not in vars(part.module)

    def __reduce__(self) -> tuple[Any, ...]:
        """Where a wrapper holds it, out of `GetState`'s reach."""
        return self.plain.__reduce__() if self.was_in_class else (copy.copy, (self.plain,))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The module's copy has no attributes yet, so it gives its class's method."""
        return copy.deepcopy(self.plain, memo)


class Forward(Override):
    @property
    def __code__(self) -> Any:
        """`torch.export` names its trace after it."""
        return inspect.unwrap(self.plain).__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        part = self.part
        # Inside another part, or the user's own compile, it is traced with the rest.
        # With a trainer's own head, that stays eager, and the backbone is a part by itself.
        if torch.compiler.is_dynamo_compiling() or not part.is_active or _is_traced() or kwargs.get(OWN_HEAD):
            return self.plain(*args, **kwargs)
        args, kwargs = tuple(map(_on_its_own, args)), {name: _on_its_own(each) for name, each in kwargs.items()}
        return _feeding(part.feeding_forward if _feeds_another.get() else part.forward, self.plain, args, kwargs)


class Generate(Override):
    """What a forward returns here feeds the next one."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _feeding(partial(self.plain, *args, **kwargs))


class GetState(Override):
    """A copy or a pickle is a plain model, which loads without fusedops."""

    def __call__(self) -> Any:
        state = dict(self.plain())
        self.part.uninstall_from(state)
        return state


class Replicate(Override):
    """`nn.DataParallel`'s replicas are made anew for each call, and run eagerly."""

    def __call__(self) -> nn.Module:
        replica = self.plain()
        self.part.uninstall_from(vars(replica))
        return replica


def _feeding(function: Callable[..., Any], *args: Any) -> Any:
    token = _feeds_another.set(True)
    try:
        return function(*args)
    finally:
        _feeds_another.reset(token)


def _on_its_own(argument: Any) -> Any:
    """Dynamo guards on the tensor that a view is of, so a slice of a batch and a whole one would each get a graph.

    Only tokens and masks are detached, since they can have no derivative to lose.
    """
    is_discrete = type(argument) is Tensor and not argument.is_floating_point() and not argument.is_complex()
    return argument.detach() if is_discrete and is_view(argument) else argument


def _is_traced() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or is_inside_torch_func()
