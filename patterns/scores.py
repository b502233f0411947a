"""Reads what a graph does to attention's scores between `q @ k.mT` and the softmax."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fusedops.patterns.masks import Visibility
from fusedops.patterns.nodes import FLOATS, aten, calls, first, is_cast, is_plain, is_tensor, number, operands, value
from fusedops.patterns.refusal import NoMatch, require

PRODUCTS = (aten.matmul, aten.bmm)
MAX_STEPS = 12
# A fill from here down leaves a key no weight. An added one must also round any score away, or a row with every key
# hidden would still follow its scores.
LOW_FILL, LOW_ADDEND = -1e9, -1e30


@dataclass(frozen=True)
class Hiding:
    """The scores become `fill` where the mask differs from `truth`."""

    mask: Node
    truth: bool
    fill: float
    addend: Node | None = None  # the additive mask that says the same, if the graph has one


@dataclass
class Scores:
    scale: float | None = 1.0
    softcap: float = 0.0
    biases: list[Node] = field(default_factory=list)
    hidings: list[Hiding] = field(default_factory=list)
    empty_row: float | str = math.nan  # what a row of -inf gives, or "mean" for the mean of V
    visibility: Visibility = field(default_factory=Visibility)

    def add(self, addend: Node, in_half: bool = False) -> None:
        """An additive mask that only hides is read as the boolean mask that it was made from."""
        require(value(addend).dtype in FLOATS, f"its additive mask is {value(addend).dtype}")
        choice = _choice(addend) if "written" not in addend.meta else None
        if choice and _is_zero(choice[0]) and (choice[1].fill <= LOW_ADDEND or (in_half and _is_half_min(choice[1]))):
            self.hidings.append(Hiding(choice[1].mask, choice[1].truth, choice[1].fill, addend))
        else:
            self.biases.append(addend)

    def settle(self) -> None:
        """Turns the hidings into `visibility`. A finite fill hides only by itself: beside another, it is a number."""
        alone = len(self.hidings) == 1 and not self.biases and self.visibility == Visibility()
        for hiding in self.hidings:
            if hiding.fill == -math.inf or alone:
                self.visibility.restrict(hiding.mask, hiding.truth)
                self.empty_row = self.empty_row if hiding.fill == -math.inf else "mean"
            else:
                require(hiding.addend is not None, "it fills with a finite value beside another mask", "fill with -inf")
                self.biases += [hiding.addend] if hiding.addend else []
        require(len(self.biases) <= 2, "it adds more than two tensors to the scores")


def _is_half_min(hiding: Hiding) -> bool:
    return hiding.fill == torch.finfo(torch.float16).min


def _is_zero(argument: Any) -> bool:
    zeros = calls(argument, aten.zeros, aten.new_zeros, aten.zeros_like) and "written" not in argument.meta
    return zeros or number(argument) == 0


def _choice(node: Node) -> tuple[Any, Hiding] | None:
    """What a `masked_fill` or `where` keeps, and how it hides the rest."""
    options: list[tuple[Any, Any, bool, Any]] = []
    if calls(node, aten.masked_fill):
        options = [(node.args[0], node.args[1], False, node.args[2])]
    elif calls(node, aten.where) and len(node.args) == 3:
        mask, if_true, if_false = node.args
        options = [(if_true, mask, True, if_false), (if_false, mask, False, if_true)]
    for kept, mask, truth, filler in options:
        fill = number(filler)
        if fill is not None and fill < 0 and value(mask).dtype == torch.bool:
            return kept, Hiding(mask, truth, torch.tensor(fill, dtype=torch.float64).to(value(node).dtype).item())
    return None


def path_to_product(node: Any, budget: int = MAX_STEPS) -> list[Node]:
    """The nodes from a matrix product to `node`, through the steps that scores take."""
    if calls(node, *PRODUCTS):
        return [node]
    if not is_tensor(node) or budget == 0:
        raise NoMatch
    sources: list[Any] = []
    if calls(node, aten.add, aten.mul):
        sources = [source for source, _ in operands(node, aten.add, aten.mul)]
    elif is_cast(node) or calls(node, aten.tanh) or (calls(node, aten.div) and is_plain(node)):
        sources = [first(node)]
    elif choice := _choice(node):
        sources = [choice[0]]
    for source in sources:
        try:
            return [*path_to_product(source, budget - 1), node]
        except NoMatch:
            continue
    raise NoMatch


def read_steps(path: list[Node]) -> Scores:
    """Folds the steps into `softcap * tanh(scale * product / softcap)`, then biases and masks."""
    scores, factor, inside_tanh = Scores(), 1.0, None
    for before, node in itertools.pairwise(path):
        other = next((x for x in node.args[:2] if x is not before), None)
        in_half, unmasked = value(node).dtype == torch.float16, not scores.biases and not scores.hidings
        if value(node).dtype.itemsize <= value(before).dtype.itemsize and value(node).dtype != value(before).dtype:
            require(unmasked, "its scores are narrowed after a mask or a bias, which can turn a finite fill into -inf")
        if calls(node, aten.mul, aten.div, aten.tanh):
            require(unmasked, "its scores are scaled after a mask or a bias")
        if calls(node, aten.tanh):
            require(inside_tanh is None, "its scores pass through tanh twice")
            factor, inside_tanh = 1.0, factor
        elif calls(node, aten.mul, aten.div):
            constant = number(other) or 0.0
            require(constant != 0, "its scores are scaled by something other than a constant")
            factor = factor * constant if calls(node, aten.mul) else factor / constant
        elif calls(node, aten.add):
            require(is_tensor(other), "a constant is added to its scores")
            scores.add(other, in_half)  # type: ignore[arg-type]
        elif choice := _choice(node):
            hiding = choice[1]
            require(
                hiding.fill <= LOW_FILL or (in_half and _is_half_min(hiding)),
                f"its mask fills with {hiding.fill:g}",
                "fill with -inf",
            )
            scores.hidings.append(hiding)
    require(inside_tanh is None or factor > 0, "its softcap is negative")
    scores.scale, scores.softcap = (factor, 0.0) if inside_tanh is None else (inside_tanh * factor, factor)
    return scores
