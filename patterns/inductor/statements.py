"""Reads the statements of Inductor's generated Python that a run can take. Any other raises `Unknown`."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fusedops.internals.dispatch import schema_of
from fusedops.ops.call import DECLARED
from fusedops.ops.library import TYPE_NUMBERS, native

OURS = {f"torch.ops.{overload}": overload for overload in DECLARED if native.Run.has_op(overload.name())}
ALLOCATORS = {"empty_strided_cpu": False, "empty_strided_cuda": True}  # whether it is a GPU's
ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Constant, ast.Name, ast.operator, ast.unaryop, ast.expr_context)


class Unknown(Exception):
    pass


@dataclass(frozen=True)
class Variable:
    """A tensor, by its name in the generated code."""

    name: str


@dataclass(frozen=True)
class Integers:
    """Expressions in the graph's sizes."""

    texts: tuple[str, ...]


@dataclass(frozen=True)
class Step:
    """A function of csrc/ops/. An argument is a `Variable`, `Integers`, a constant, or a step that gives a view."""

    name: str
    arguments: tuple[Any, ...]
    results: int = 1


@dataclass(eq=False)
class Statement:
    text: str
    is_taken = False  # by a run, so that Python no longer runs it


@dataclass(eq=False)
class Compute(Statement):
    target: str | None
    step: Step


@dataclass(eq=False)
class Rename(Statement):
    """target = source, or target = source[item]"""

    target: str
    source: str
    item: int | None


@dataclass(eq=False)
class Delete(Statement):
    name: str


@dataclass(eq=False)
class Check(Statement):
    name: str
    step: Step | None  # none for a result's alignment, since each of ours starts its own storage


def read(node: ast.stmt) -> list[Statement]:
    match node:
        case ast.Delete(targets):
            return [Delete(f"del {name}", name) for name in map(_name, targets)]
        case ast.Assign([ast.Name(target)], ast.Name(source)):
            return [Rename(f"{target} = {source}", target, source, None)]
        case ast.Assign([ast.Name(target)], ast.Subscript(ast.Name(source), ast.Constant(int(item)))):
            return [Rename(f"{target} = {source}[{item}]", target, source, item)]
        case ast.Assign([ast.Name(target)], ast.Call() as call) if (step := _step(call)).results:
            return [Compute("", target, step)]
        case ast.Expr(ast.Call(ast.Name(function), arguments, []) as call) if function.startswith("assert_"):
            return list(_checks(function, arguments, call))
        case ast.Expr(ast.Call() as call):
            return [Compute("", None, _step(call))]
    raise Unknown


def _checks(function: str, arguments: list[ast.expr], call: ast.Call) -> Iterator[Check]:
    match function, arguments:
        case "assert_alignment", [x, *_]:
            yield Check(ast.unparse(call), _name(x), None)
        case "assert_size_stride", [x, sizes, strides]:
            yield _check(x, sizes, strides, "input")
        case "assert_size_stride", [x, sizes, strides, ast.Constant(str(source))]:
            yield _check(x, sizes, strides, source)
        case "assert_tensor_metadata", [x, sizes, strides, _, ast.Constant(str(source))]:
            yield Check(ast.unparse(call), _name(x), _check(x, sizes, strides, source).step)
        case "assert_size_stride_grouped", [
            ast.Tuple(xs),
            ast.Tuple(shapes),
            ast.Tuple(steps),
            ast.Constant(str(source)),
        ]:
            yield from (_check(*each, source) for each in zip(xs, shapes, steps, strict=True))
        case _:
            raise Unknown


def _check(x: ast.expr, sizes: ast.expr, strides: ast.expr, source: str) -> Check:
    name, layout = _name(x), (_shape(sizes), _shape(strides))
    shapes = ", ".join(f"({''.join(f'{text}, ' for text in each.texts)})" for each in layout)
    step = Step("expect", (Variable(name), *layout, source), 0)
    return Check(f"assert_size_stride({name}, {shapes}, {source!r})", name, step)


def _step(call: ast.Call) -> Step:
    function, named = ast.unparse(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
    if function in OURS:
        return _our_op(OURS[function], call.args, named)
    match function, call.args, sorted(map(str, named)):
        case "reinterpret_tensor", [x, sizes, strides, offset], []:
            return Step("view", (_tensor(x), _shape(sizes), _shape(strides), _integers(offset)))
        case _, [sizes, strides, dtype], [] if function in ALLOCATORS:
            number = _integers(ast.Constant(_type_number(dtype)))
            return Step("empty", (_shape(sizes), _shape(strides), number, ALLOCATORS[function]))
        case "extern_kernels.mm" | "extern_kernels.bmm", [a, b], ["out"]:
            operands = tuple(map(_tensor, (a, b, named["out"])))
            return Step(function.replace("extern_kernels.", "aten::"), operands, 0)
        case "extern_kernels.addmm", [c, a, b], ["alpha", "beta", "out"]:
            scales = (_constant(named[name], "float") for name in ("beta", "alpha"))
            return Step("aten::addmm", (*map(_tensor, (c, a, b)), *scales, _tensor(named["out"])), 0)
    raise Unknown


def _our_op(overload: Any, positional: list[ast.expr], named: dict[Any, ast.expr]) -> Step:
    schema, defaults = schema_of(overload), DECLARED[overload].defaults
    given = dict(zip(defaults, positional, strict=False)) | named
    if len(given) != len(positional) + len(named) or given.keys() - defaults:
        raise Unknown
    values = (given.get(name) or ast.Constant(default) for name, default in defaults.items())
    arguments = []
    for value, each in zip(values, schema.arguments, strict=True):
        argument = _argument(value, str(each.type))
        arguments.append(Step("written", (argument,)) if each.is_write and argument else argument)
    return Step(overload.name(), tuple(arguments), len(schema.returns))


def _argument(node: ast.expr, kind: str) -> Any:
    if kind.startswith("Optional["):
        is_none = isinstance(node, ast.Constant) and node.value is None
        return None if is_none else _argument(node, kind.removeprefix("Optional[").removesuffix("]"))
    if kind == "Tensor":
        return _tensor(node)
    return _integers(node) if kind == "int" else _constant(node, kind)


def _tensor(node: ast.expr) -> Variable | Step:
    if isinstance(node, ast.Call) and (step := _step(node)).name == "view":
        return step
    return Variable(_name(node))


def _name(node: ast.expr) -> str:
    if not isinstance(node, ast.Name):
        raise Unknown
    return node.id


def _constant(node: ast.expr, kind: str) -> float | bool | str:
    match kind, node:
        case "float", ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -float(number)
        case "float", ast.Constant(int(number) | float(number)):
            return float(number)
        case ("bool", ast.Constant(bool(value))) | ("str", ast.Constant(str(value))):
            return value
    raise Unknown


def _type_number(node: ast.expr) -> int:
    names = list(map(str, TYPE_NUMBERS))
    if (name := ast.unparse(node)) not in names:
        raise Unknown
    return names.index(name)


def _shape(node: ast.expr) -> Integers:
    if not isinstance(node, ast.Tuple):
        raise Unknown
    return _integers(*node.elts)


def _integers(*nodes: ast.expr) -> Integers:
    """A run's sizes are all computed before its first step, so none may look at a tensor."""
    if not all(map(_is_arithmetic, nodes)):
        raise Unknown
    return Integers(tuple(str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node) for node in nodes))


def _is_arithmetic(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value):
            return isinstance(value, int)
        case ast.Call(ast.Name("max" | "min") | ast.Attribute(ast.Name("math"), "floor" | "ceil"), arguments, []):
            return all(map(_is_arithmetic, arguments))
    return isinstance(node, ARITHMETIC) and all(map(_is_arithmetic, ast.iter_child_nodes(node)))
