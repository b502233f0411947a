"""Typed calls. A subclass of `Call` is the one declaration of an op, and an instance is one call of it."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import cache
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any, ClassVar, Protocol, TypeVar

from torch import Tensor
from torch.fx import Node
from typing_extensions import Self, dataclass_transform

from fusedops.internals.dispatch import schema_of
from fusedops.ops.library import ops
from fusedops.ops.registration import register
from fusedops.ops.traits import Autocast, Lowering, PerToken, Way
from fusedops.refusal import UnknownArgument

Operand = Annotated[Any, "Tensor"]  # a tensor where the call runs, and a node where it stands in a graph
C = TypeVar("C", bound="Call")

DECLARED: dict[Any, type["Call"]] = {}  # by the op's overload
_TYPES: dict[str, Any] = {"Tensor": Operand, "int": int, "float": float, "bool": bool, "str": str}
_TYPES |= {f"Optional[{name}]": kind | None for name, kind in _TYPES.items()}
_CONSTANTS = (NoneType, int, float, str)


class Emitter(Protocol):
    def emit(self, target: Any, *args: Any) -> Node: ...
    def emit_once(self, target: Any, *args: Any) -> Node: ...


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Call:
    """Each subclass is a frozen dataclass with a field for each argument. One with no `op` only groups fields.

    An argument is *set* if it differs from its field's default. Whoever rebuilds a call names the arguments that they
    understand, in `require_only`, so that one which is added later stops them rather than vanishing.
    """

    lowering: ClassVar = Lowering.EXACT_STRIDES
    per_token: ClassVar[PerToken | None] = None
    autocast: ClassVar[Autocast | None] = None
    sharding: ClassVar[Sequence[Way]] = ()
    on_host: ClassVar[Sequence[str]] = ()  # the tensors that stay there, wherever the others are
    gradient: ClassVar[Any] = None  # a `Gradient` sets this

    op_name: ClassVar[str]
    op: ClassVar[Any]
    overload: ClassVar[Any]  # each op has one
    defaults: ClassVar[dict[str, Any]]  # of every argument, in the schema's order
    _in_order: ClassVar[Any]

    def __init_subclass__(cls, op: str = "") -> None:
        own = {field.name: field for field in fields(dataclass(frozen=True, kw_only=True, eq=False)(cls))}  # type: ignore[arg-type]
        if not op:
            return
        cls.op_name, cls.op = op, getattr(ops, op)
        cls.overload = cls.op.default
        arguments = schema_of(cls.overload).arguments
        _check_against_schema(cls, own, arguments)
        cls.defaults = {argument.name: own[argument.name].default for argument in arguments}
        cls._in_order = staticmethod(
            attrgetter(*cls.defaults) if len(own) > 1 else lambda call: (*vars(call).values(),)
        )
        DECLARED[cls.overload] = cls
        register(cls, is_differentiable=cls.with_gradient is not Call.with_gradient)

    @classmethod
    def bind(cls, *args: Any) -> Self:
        """From the arguments as the dispatcher passes them: by position, and without the defaults at the end."""
        return cls._holding(dict(zip(cls.defaults, args)))  # noqa: B905

    @classmethod
    def of(cls, node: Node) -> Self:
        """The call that a node makes, of this class's op or a subclass's."""
        kind = DECLARED[node.target]
        assert issubclass(kind, cls), f"{node.target} is no {cls.__name__}"
        return kind.bind(*node.args).replace(**node.kwargs)

    @classmethod
    def _holding(cls, values: dict[str, Any]) -> Self:
        """Several times quicker than the constructor, which an eager call would feel. It keeps `values`."""
        call = object.__new__(cls)
        object.__setattr__(call, "__dict__", values)
        return call

    def arguments(self) -> tuple[Any, ...]:
        return self._in_order(self)

    def set_arguments(self) -> dict[str, Any]:
        """A dynamic number counts as set, whatever it is now."""
        defaults = self.defaults
        return {name: x for name, x in vars(self).items() if not (isinstance(x, _CONSTANTS) and x == defaults[name])}

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if x is not None and isinstance(x, Tensor)}

    def names_of(self, node: Node) -> set[str]:
        """The arguments that are this node."""
        return {name for name, x in vars(self).items() if x is node}

    def has_only(self, *understood: str) -> bool:
        return not self.set_arguments().keys() - understood

    def require_only(self, *understood: str) -> None:
        for name in self.set_arguments().keys() - understood:
            raise UnknownArgument(self.op_name, name)

    def replace(self, **changes: Any) -> Self:
        if not changes.keys() <= self.defaults.keys():
            raise TypeError(f"{self.op_name} has no argument {min(changes.keys() - self.defaults)}")
        return self._holding(vars(self) | changes)

    def to(self, kind: type[C], renamed: Mapping[str, str] = {}, **more: Any) -> C:
        """The same arguments for another op. One that is set, and has no place there, is refused."""
        values = self.set_arguments()
        if renamed:
            values = {renamed.get(name, name): x for name, x in values.items()}
        if not values.keys() <= kind.defaults.keys():
            raise UnknownArgument(self.op_name, min(values.keys() - kind.defaults))
        return kind.bind().replace(**_other_defaults(self.overload, kind.overload) | values | more)

    def run(self) -> Any:
        return self.overload(*self.arguments())

    def emit(self, edit: Emitter, once: bool = False) -> Node:
        return (edit.emit_once if once else edit.emit)(self.overload, *self.arguments())

    def write_to(self, node: Node) -> None:
        """Changes the node's arguments to these."""
        node.args, node.kwargs = self.arguments(), {}

    def fake(self) -> Any:
        """The results, with their real shapes, strides and types."""
        raise NotImplementedError

    def with_gradient(self) -> Any:
        """Runs the call so that autograd records it. A public op overrides this, to name its private one."""
        return self.gradient.apply(self)


@cache
def _other_defaults(source: Any, target: Any) -> dict[str, Any]:
    """One op's defaults, where another has the argument with another default or none."""
    ours, theirs = DECLARED[source].defaults, DECLARED[target].defaults
    return {name: x for name, x in ours.items() if theirs.get(name, x) != x}


def _check_against_schema(kind: type[Call], own: Mapping[str, Any], arguments: Sequence[Any]) -> None:
    def differs(argument: Any) -> bool:
        field = own.get(argument.name)
        if field is None or field.type != _TYPES[str(argument.type)]:
            return True
        return argument.has_default_value() and (field.default is MISSING or field.default != argument.default_value)

    wrong = {argument.name for argument in arguments if differs(argument)}
    wrong |= own.keys() - {argument.name for argument in arguments}
    if wrong:
        raise ImportError(
            f"{kind.__name__} and the schema of {kind.op_name} differ in {', '.join(sorted(wrong))}. If the sources "
            "have changed, build them again: pip install --editable ."
        )
