"""Recognises an activation by its algebra, so that the order and grouping of its terms do not matter."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.patterns.graph.nodes import (
    after_casts,
    arguments,
    aten,
    calls,
    first,
    is_cast,
    is_plain,
    number,
    packet,
    sole_user,
)
from fusedops.refusal import NoMatch, require

# Constants that agree to fp32's precision are the same constant.
TOLERANCE = 2.0**-23
FUNCTIONS = {aten.erf: "erf", aten.tanh: "tanh", aten.sigmoid: "sigmoid", aten.relu: "relu", aten.silu: "silu"}


@dataclass(frozen=True)
class Formula:
    """The sum of `coefficient * x**i * f(inner)**j` over `terms[i, j]`, where `inner` is a polynomial in x."""

    terms: Mapping[tuple[int, int], float]
    function: str = ""
    inner: "Formula | None" = None

    def is_close(self, other: "Formula") -> bool:
        return (
            self.function == other.function
            and (self.inner is None or other.inner is None or self.inner.is_close(other.inner))
            and self.terms.keys() == other.terms.keys()
            and all(math.isclose(c, other.terms[powers], rel_tol=TOLERANCE) for powers, c in self.terms.items())
        )

    def _with(self, other: "Formula", terms: list[tuple[tuple[int, int], float]]) -> "Formula":
        if self.function and other.function and (self.function, self.inner) != (other.function, other.inner):
            raise NoMatch
        sums: dict[tuple[int, int], float] = defaultdict(float)
        for powers, coefficient in terms:
            sums[powers] += coefficient
        return Formula(dict(sums), self.function or other.function, self.inner or other.inner)

    def __add__(self, other: "Formula") -> "Formula":
        return self._with(other, [term for term in (*self.terms.items(), *other.terms.items()) if term != ((0, 0), 0)])

    def __mul__(self, other: "Formula") -> "Formula":
        pairs = [(a, b) for a in self.terms.items() for b in other.terms.items()]
        return self._with(other, [((i + k, j + m), c * d) for ((i, j), c), ((k, m), d) in pairs])


def constant(value: float) -> Formula:
    return Formula({(0, 0): value})


def apply(function: str, inner: Formula) -> Formula:
    if inner.function:
        raise NoMatch
    return Formula({(0, 1): 1.0}, function, inner)


X, HALF, ONE = Formula({(1, 0): 1.0}), constant(0.5), constant(1.0)
TANH_ARGUMENT = constant(math.sqrt(2 / math.pi)) * (X + constant(0.044715) * X * X * X)
ACTIVATIONS = [
    *((name, apply(name, X)) for name in ("relu", "gelu", "gelu_tanh", "silu")),
    ("gelu", HALF * X * (ONE + apply("erf", X * constant(math.sqrt(0.5))))),
    ("gelu_tanh", HALF * X * (ONE + apply("tanh", TANH_ARGUMENT))),
    ("gelu_sigmoid", X * apply("sigmoid", X * constant(1.702))),
    ("silu", X * apply("sigmoid", X)),
    ("relu2", apply("relu", X) * apply("relu", X)),
]


def activation_of(x: Node) -> tuple[str, Node]:
    """The name of the activation that the graph applies to x, and the node that holds its result."""
    known, pending = {x: X}, sorted(x.users)
    while pending:
        node = heapq.heappop(pending)
        if node in known:
            continue
        try:
            formula = known[node] = _formula(node, known)
        except NoMatch:
            continue
        for name, wanted in ACTIVATIONS:
            if formula.is_close(wanted) and not (name == "relu" and _is_only_squared(node)):
                return name, node
        for user in node.users:
            heapq.heappush(pending, user)
    resembles = any((1, 1) in formula.terms for formula in known.values())
    require(not resembles, "its activation is none of ReLU, its square, SiLU and the three forms of GELU")
    raise NoMatch


def _is_only_squared(node: Node) -> bool:
    user = sole_user(node := after_casts(node))
    is_power = calls(user, aten.pow) and first(user) is node and number(user.args[1]) == 2
    return is_power or calls(user, aten.square) or (calls(user, aten.mul) and user.args == (node, node))


def _formula(node: Node, known: Mapping[Node, Formula]) -> Formula:
    def of(argument: Any) -> Formula:
        if isinstance(argument, Node) and argument in known:
            return known[argument]
        return constant(_constant(argument))

    if is_cast(node):
        return of(first(node))
    if calls(node, aten.gelu):
        return apply("gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu", of(first(node)))
    if calls(node, *FUNCTIONS):
        return apply(FUNCTIONS[packet(node)], of(first(node)))
    if calls(node, aten.add) and is_plain(node):
        return of(node.args[0]) + of(node.args[1])
    if calls(node, aten.mul):
        return _bounded(of(node.args[0]) * of(node.args[1]))
    if calls(node, aten.div) and is_plain(node) and (divisor := _constant(node.args[1])):
        return of(first(node)) * constant(1 / divisor)
    if calls(node, aten.square, aten.pow):
        exponent = _constant(node.args[1]) if calls(node, aten.pow) else 2
        if exponent in (2, 3):
            return _bounded(math.prod([of(first(node))] * int(exponent), start=ONE))
    raise NoMatch


def _constant(argument: object) -> float:
    value = number(argument)
    if value is None:
        raise NoMatch
    return value


def _bounded(formula: Formula) -> Formula:
    """No activation has a power above three, and a long chain of products would make the terms explode."""
    if any(max(powers) > 3 for powers in formula.terms):
        raise NoMatch
    return formula
