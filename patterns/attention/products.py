"""Reads a batched matrix product, however it is spelled, and brings its operands' axes into a wanted order."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    PERMUTATIONS,
    aten,
    before_widening,
    calls,
    first,
    is_plain,
    is_tensor,
    number,
    operands,
    permutation,
    value,
)
from fusedops.refusal import NoMatch, expect

PRODUCTS = (aten.matmul, aten.bmm, aten.mm, aten.baddbmm, aten.einsum)
BATCH_LETTERS = "0123456789"  # for the axes of an ellipsis


@dataclass(frozen=True)
class Factor:
    """A tensor with a letter for each axis, as einsum has them."""

    node: Node
    letters: str

    def bare(self, scaled: bool) -> tuple["Factor", float]:
        """Goes back through permutations and widening casts, and if `scaled` through constant factors too."""
        node, letters, scale = self.node, self.letters, 1.0
        while True:
            node = before_widening(node)
            if calls(node, *PERMUTATIONS):
                node, letters = first(node), _before_permutation(node, letters)
            elif scaled and (step := _constant_factor(node)):
                node, scale = step[0], scale * step[1]
            else:
                return Factor(node, letters), scale

    def seen_as(self, source: Node) -> "Factor | None":
        """The same factor, if it is `source` or a permutation of that."""
        if calls(self.node, *PERMUTATIONS) and first(self.node) is source:
            return Factor(source, _before_permutation(self.node, self.letters))
        return self if self.node is source else None

    def arranged(self, edit: Edit, wanted: str) -> Node:
        """A letter that the tensor lacks becomes an axis of size one."""
        node, order = self.node, [self.letters.index(letter) for letter in wanted if letter in self.letters]
        if order != sorted(order):
            node = edit.emit(aten.permute.default, node, order)
        for axis, letter in enumerate(wanted):
            if letter not in self.letters:
                node = edit.emit(aten.unsqueeze.default, node, axis)
        return node


def _before_permutation(node: Node, letters: str) -> str:
    order = permutation(node)
    return "".join(letters[order.index(axis)] for axis in range(len(order)))


def _constant_factor(node: Node) -> tuple[Node, float] | None:
    steps = [(inner, number(other)) for inner, other in operands(node, aten.mul)]
    if calls(node, aten.div) and is_plain(node) and (divisor := number(node.args[1])):
        steps = [(first(node), 1 / divisor)]
    for inner, factor in steps:
        if factor is not None and is_tensor(inner) and value(inner).dtype == value(node).dtype:
            return inner, factor
    return None


@dataclass(frozen=True)
class Product:
    left: Factor
    right: Factor
    letters: str  # of the result
    summed: str

    @staticmethod
    def of(node: Node) -> "Product":
        expect(calls(node, *PRODUCTS))
        einsum = calls(node, aten.einsum)
        tensors: Any = node.args[1] if einsum else node.args[-2:]
        equation = first(node).replace(" ", "") if einsum else "...ik,...kj->...ij"
        terms = equation.replace("->", ",").split(",")
        expect(isinstance(tensors, list | tuple) and len(tensors) == 2 and len(terms) == 3)
        left, right, result = (Factor(x, _spelled(term, x)) for x, term in zip((*tensors, node), terms, strict=True))
        summed = set(left.letters + right.letters) - set(result.letters)
        expect(len(summed) == 1 and summed <= set(left.letters) & set(right.letters))
        return Product(left, right, result.letters, summed.pop())

    def factors(self, letter: str) -> tuple[Factor, Factor]:
        """The operand that has this letter, and the one that lacks it."""
        expect((letter in self.left.letters) != (letter in self.right.letters))
        return (self.left, self.right) if letter in self.left.letters else (self.right, self.left)


def _spelled(term: str, node: Node) -> str:
    rank = value(node).dim()
    hidden = rank - len(term.replace("...", ""))
    letters = term.replace("...", BATCH_LETTERS[:hidden][::-1])
    if hidden < 0 or len(set(letters)) != rank or len(letters) != rank:
        raise NoMatch
    return letters
