"""Reading an ATen graph: arguments by name, constants, shapes, and seeing through casts."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusedops.internals.dispatch import HigherOrderOperator, schema_of
from fusedops.internals.graphs import FLEX_ATTENTION, GROUPED_MM, TO_COPY, UNSAFE_VIEW
from fusedops.patterns.graph.guards import assumed
from fusedops.refusal import require

aten = torch.ops.aten
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
BYTES = (torch.int8, torch.float8_e4m3fn)
RESHAPES = (aten.view, aten.reshape, UNSAFE_VIEW, aten.flatten, aten.unflatten)
CASTS = (aten.to, TO_COPY, aten.type_as)
SPLITS = (aten.chunk, aten.split, aten.split_with_sizes, aten.unbind)
PERMUTATIONS = (aten.permute, aten.transpose, aten.swapaxes, aten.swapdims, aten.t, aten.mT, aten.numpy_T)

# The keys in a node's `meta` that say where it came from, and under which modes it runs.
KEPT_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
MODES = ("autocast", "grad_enabled")


def value(node: Node) -> Tensor:
    """The fake tensor that stands for the node's result."""
    return node.meta["val"]


def is_tensor(argument: object) -> TypeGuard[Node]:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), Tensor)


def has_bytes(node: Node) -> bool:
    return is_tensor(node) and value(node).dtype in BYTES


def calls(argument: object, *ops: object) -> TypeGuard[Node]:
    """Whether this is a call of any overload of one of the ops."""
    return isinstance(argument, Node) and packet(argument) in ops


def arguments(node: Node) -> dict[str, Any]:
    """All of an op's arguments by name, defaults included."""
    schema = schema_of(node.target).arguments
    given = dict(zip((argument.name for argument in schema), node.args, strict=False)) | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def is_grouped_product(argument: object) -> bool:
    """torch's, or the op that transformers uses in its place for other types than bf16."""
    is_stand_in = isinstance(argument, Node) and str(packet(argument)) == "transformers.grouped_mm_fallback"
    return is_stand_in or calls(argument, GROUPED_MM)


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "fusedops"


def packet(node: Node) -> Any:
    """The op that the node calls, whichever overload. `view(dtype)` is no reshape, so it stands apart."""
    if "opaque" in node.meta:
        return None
    return node.target if node.target is aten.view.dtype else getattr(node.target, "overloadpacket", node.target)


def first(node: Node) -> Any:
    return node.args[0]


def operands(argument: object, *ops: object) -> Iterator[tuple[Any, Any]]:
    """Both orders of a commutative op's two operands, if this is a plain call of it."""
    if calls(argument, *ops) and is_plain(argument):
        yield argument.args[0], argument.args[1]
        yield argument.args[1], argument.args[0]


def is_plain(node: Node) -> bool:
    """False for an `add` or `sub` that scales an operand, and for a `div` that rounds."""
    named = arguments(node)
    return named.get("alpha", 1) == 1 and named.get("rounding_mode") is None


def is_written(*nodes: Node) -> bool:
    """Whether any of these results is changed in place after it is made."""
    return any("written" in node.meta for node in nodes)


def is_opaque(node: Node) -> bool:
    """A call that the retrace carried over as it was, and whose effects we do not know."""
    return (isinstance(node.target, HigherOrderOperator) and node.target is not FLEX_ATTENTION) or "opaque" in node.meta


def trains(graph: Graph) -> bool:
    """The retrace marks as tracked each node that reads a tensor which requires a gradient."""
    return any("tracked" in node.meta and node.meta["grad_enabled"] for node in graph.nodes)


def may_need_gradient(node: Node) -> bool:
    return value(node).is_floating_point() and ("tracked" in node.meta or "requires_grad" in node.meta)


def cuts_gradient(node: Node) -> bool:
    """Whether the node reads a tensor that has a gradient, and passes none back to it."""
    return "tracked" in node.meta and (not node.meta["grad_enabled"] or calls(node, aten.detach_))


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def results_of(node: Node) -> list[tuple[int, Node]]:
    """Of an op with several results, the nodes that pick one out, each with its index."""
    return [(user.args[1], user) for user in node.users]  # type: ignore[misc]


def number(argument: object, depth: int = 6) -> float | None:
    """The value of a constant, however it is held. A float that Dynamo made dynamic is guarded on."""
    if is_tensor(argument):
        exact = (
            _scalar(argument, depth - 1) if depth and value(argument).dim() == 0 and not is_written(argument) else None
        )
        return None if exact is None else rounded(exact, value(argument).dtype)
    if isinstance(argument, Node):
        argument = argument.meta.get("val")
    if isinstance(argument, torch.SymFloat | torch.SymInt):
        argument = assumed(argument)
    return float(argument) if isinstance(argument, int | float) else None


def dropout_rate(argument: object) -> float:
    rate = number(argument)
    require(rate is not None and 0 <= rate <= 1, "its dropout rate is not a constant from 0 to 1")
    return rate or 0.0


def rounded(exact: float, dtype: torch.dtype) -> float:
    return torch.tensor(exact, dtype=torch.float64).to(dtype).item()


def _scalar(node: Node, depth: int) -> float | None:
    if calls(node, aten.full, aten.scalar_tensor, *CASTS):
        return number(node.args[1] if calls(node, aten.full) else first(node), depth)
    if not calls(node, aten.sqrt, aten.mul) or (left := number(first(node), depth)) is None:
        return None
    if calls(node, aten.sqrt):
        return math.sqrt(left) if left >= 0 else None
    return None if (right := number(node.args[1], depth)) is None else left * right


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal. Dynamic ones that are equal now are guarded to stay so."""
    equal = a == b
    if statically_known_true(equal):
        return True
    return isinstance(equal, torch.SymBool) and bool(equal.node.hint) and bool(assumed(equal))


def hint(size: Any) -> float:
    """A size in this call. It adds no guard, so no result may depend on it."""
    return size if isinstance(size, int) else size.node.hint or math.inf


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def size_nodes(graph: Graph) -> dict[Any, Node]:
    """The first node that holds each dynamic size, by its expression."""
    holders = (node for node in reversed(graph.nodes) if isinstance(node.meta.get("val"), torch.SymInt))
    return {node.meta["val"].node.expr: node for node in holders}


def is_last_axis(axis: Any, node: Node) -> bool:
    axes = axis if isinstance(axis, list | tuple) else [axis]
    return len(axes) == 1 and axes[0] in (-1, value(node).dim() - 1)


def is_cast(argument: object) -> TypeGuard[Node]:
    """A change among the three floating-point types, or a plain copy: only rounding can differ."""
    if not calls(argument, *CASTS, aten.clone, aten.contiguous):
        return False
    before, after = value(first(argument)), value(argument)
    return before.dtype in FLOATS and after.dtype in FLOATS and before.device == after.device


def narrows(node: Node) -> bool:
    """A cast from fp32 to 16 bits that passes a gradient, as autocast makes in training."""
    if node.target is not aten.to.dtype or value(first(node)).dtype != torch.float32:
        return False
    is_half = value(node).dtype in (torch.float16, torch.bfloat16)
    return is_half and node.meta["grad_enabled"] and not is_written(node, first(node))


def before_casts(node: Node) -> Node:
    while is_cast(node):
        node = first(node)
    return node


def before_views(node: Node) -> Node:
    """Before its reshapes and permutations, and of several results the op that made them."""
    while calls(node, operator.getitem, *RESHAPES, *PERMUTATIONS):
        node = first(node)
    return node


def before_widening(node: Node) -> Node:
    """Sees through the casts that change no value."""
    while is_cast(node) and value(node).dtype in (torch.float32, value(first(node)).dtype):
        node = first(node)
    return node


def after_casts(node: Node, computed_as: torch.dtype | None = None) -> Node:
    """Stops at a rounding to 16 bits that another cast follows, since the model may count on that rounding."""
    own = computed_as or value(node).dtype
    while (user := sole_user(node)) and calls(user, *CASTS) and is_cast(user) and first(user) is node:
        if value(node).dtype not in (own, torch.float32, value(user).dtype):
            break
        node = user
    return node


def is_channel_vector(argument: object, of: Node) -> TypeGuard[Node]:
    """One floating-point entry for each channel of `of`, as a gain or a bias has."""
    if not is_tensor(argument):
        return False
    vector, whole = value(argument), value(of)
    fits = 1 <= vector.dim() <= whole.dim() and same_shape(vector.shape, [1] * (vector.dim() - 1) + [whole.shape[-1]])
    return fits and vector.dtype in FLOATS


def channel_range(argument: object) -> tuple[Node, range] | None:
    """The tensor that this is a slice of along the last axis, and which channels it takes."""
    piece = calls(argument, operator.getitem) and calls(first(argument), aten.chunk, aten.split, aten.split_with_sizes)
    if not isinstance(argument, Node) or not (piece or calls(argument, aten.slice)):
        return None
    named = arguments(first(argument) if piece else argument)
    whole = named["self"]
    if not is_last_axis(named["dim"], whole):
        return None
    if piece:
        widths = [number_of(part.shape[-1]) for part in first(argument).meta["val"]]
        index = range(len(widths))[argument.args[1]]  # type: ignore[index]
        return whole, range(sum(widths[:index]), sum(widths[: index + 1]))
    bounds = [number_of(named[name]) if named[name] is not None else None for name in ("start", "end", "step")]
    return whole, range(number_of(value(whole).shape[-1]))[slice(*bounds)]


def number_of(size: Any) -> int:
    """A count of channels or heads. One that Dynamo made dynamic is guarded on."""
    size = size.meta["val"] if isinstance(size, Node) else size
    count = size if isinstance(size, int) or size.node.expr.is_number else assumed(size)
    require(count is not None, "its number of channels or heads is dynamic")
    return int(count)


def permutation(node: Node) -> list[int]:
    """For one of PERMUTATIONS, the input's axis that each axis of the result comes from."""
    order, named = list(range(value(node).dim())), arguments(node)
    if calls(node, aten.permute):
        return [order[axis] for axis in named["dims"]]
    if calls(node, aten.t, aten.numpy_T) or not order:
        return order[::-1]
    _, a, b = (None, -2, -1) if calls(node, aten.mT) else named.values()
    order[a], order[b] = order[b], order[a]
    return order
