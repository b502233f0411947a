"""What happens to attention's scores before the softmax, and which of it only hides keys."""

import math
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node

from fusedops.patterns.attention.masks import Visibility
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import (
    FLOATS,
    PERMUTATIONS,
    RESHAPES,
    aten,
    calls,
    first,
    is_cast,
    is_tensor,
    is_written,
    may_need_gradient,
    number,
    rounded,
    same_shape,
    value,
)
from fusedops.refusal import require

# A fill of LOW_FILL or less gives a key no weight. A fill that is added must be at most LOW_ADDEND, so that the sum
# rounds to the fill itself. Otherwise the softmax of a row whose keys are all hidden would still depend on its scores.
LOW_FILL, LOW_ADDEND = -1e9, -1e30
LEAST_LATE_SCALE = 0.01  # scaled by at least this, a fill still gives a key no weight
BESIDE_A_MASK = "it fills with a finite value beside another mask"
MOVES = (*RESHAPES, *PERMUTATIONS, aten.unsqueeze, aten.expand, aten.slice)


@dataclass(frozen=True)
class Hiding:
    """The scores become `fill` where the mask differs from `truth`."""

    mask: Node
    truth: bool
    fill: float
    addend: Node | None = None  # the additive mask that says the same, if the graph has one
    kept: Node | None = None  # what that mask adds to the visible scores


@dataclass
class Scores:
    edit: Edit
    scale: float | None = 1.0
    softcap: float = 0.0
    query_scalings: list[tuple[Any, Node]] = field(default_factory=list)  # scalings by a tensor, applied to q instead
    steps: list[Node | Hiding] = field(default_factory=list)  # in order; a Node is a bias that is added
    empty_row: float | str = math.nan  # what a row of -inf gives, or "mean" for the mean of V
    visibility: Visibility = field(default_factory=Visibility)
    dropout: float = 0.0
    sinks: Node | None = None

    def add(self, addend: Any, in_half: bool = False, rounded_to: torch.dtype | None = None) -> None:
        """An additive mask that only hides is read as the boolean mask that it was made from."""
        if _is_zero(addend):
            return
        require(is_tensor(addend), "a constant is added to its scores")
        require(value(addend).dtype in FLOATS, f"its additive mask is {value(addend).dtype}")
        source = addend
        while calls(source, aten.contiguous, aten.clone) and not is_written(source):
            source = first(source)
        kept, hiding = (read_choice(source) if not is_written(source) else None) or (None, None)
        if rounded_to and rounded_to != value(addend).dtype:  # which can turn a finite fill into -inf
            addend = self.edit.emit_once(aten.to.dtype, addend, rounded_to)
            hiding = hiding and replace(hiding, fill=rounded(hiding.fill, rounded_to))
        if hiding and is_moderate(kept) and (hiding.fill <= LOW_ADDEND or (in_half and is_half_min(hiding))):
            self.steps.append(replace(hiding, addend=addend, kept=None if _is_zero(kept) else kept))
        else:
            self.steps.append(addend)

    def scale_steps(self, factor: float) -> None:
        require(not self.steps or LEAST_LATE_SCALE <= factor <= 1, "its scores are scaled after a mask or a bias")

        def scaled(node: Node | None) -> Any:
            return node and self.edit.emit_once(aten.mul.Tensor, self._wide(node), factor)

        self.steps = [
            Hiding(step.mask, step.truth, step.fill * factor, scaled(step.addend), scaled(step.kept))
            if isinstance(step, Hiding)
            else scaled(step)
            for step in self.steps
        ]

    def check_floor(self, floor: float | None) -> None:
        """`max(scores + mask, fill)` only undoes an overflow of the sum."""
        hiding = self._sole_hiding()
        reason = "its scores are clamped at another value than their mask's fill"
        require(hiding is not None and hiding.fill == floor, reason)
        halves = hiding and self._gradient_passes_the_fill(hiding)
        require(not halves, "its clamp halves the gradient of a row with no key")

    def check_gated_sinks(self) -> None:
        """A row with no key must give zeros, as it does where the sink is one more score."""
        gives_zeros = (hiding := self._sole_hiding()) and hiding.fill != -math.inf and self._sinks_outweigh_fills()
        reason = "a sink gates its result, which may be NaN in a row with no key"
        require(gives_zeros or all(map(is_moderate, self.steps)), reason)

    def _sole_hiding(self) -> Hiding | None:
        """The mask, if no other step can hide a key."""
        steps = [step for step in self.steps if not is_moderate(step)]
        return steps[0] if len(steps) == 1 and isinstance(steps[0], Hiding) else None

    def settle(self) -> list[Node]:
        """Moves the masks that only hide keys into `visibility`, and returns the other steps as biases.

        A finite fill counts as hiding only if it is the sole mask. Another mask may be just as low, so beside one the
        fill stays a bias.
        """
        hidings = [step for step in self.steps if isinstance(step, Hiding)]
        moderate = all(isinstance(step, Hiding) or is_moderate(step) for step in self.steps)
        as_one = len(hidings) == 1 or (all(map(_refills, hidings)) and len({each.fill for each in hidings}) == 1)
        alone = as_one and moderate and self.visibility == Visibility()
        biases: list[Node] = []
        shallow = None  # a fill that stays a bias, and is too high to swallow any score
        for index, step in enumerate(self.steps):
            if not isinstance(step, Hiding):
                biases.append(step)
            elif alone and step.addend and self._gradient_passes_the_fill(step):
                biases.append(step.addend)
                self._skip_tiles(step)
            elif alone or (step.fill == -math.inf and not any(map(_refills, self.steps[index:]))):
                self._require_no_later_gradient(step, self.steps[index + 1 :])
                self.visibility.restrict(step.mask, step.truth)
                self.empty_row = self.empty_row if step.fill == -math.inf else "mean"
                biases += [step.kept] if step.kept else []
            else:
                biases = [*biases, step.addend] if step.addend else [self._filled(biases, step)]
                shallow = step if step.addend is None and step.fill > LOW_ADDEND else shallow
        if shallow:
            require(
                self.visibility == Visibility() and sum(map(_refills, hidings)) == 1, BESIDE_A_MASK, "fill with -inf"
            )
            biases = [self._deepened(biases, shallow)]
        while len(biases) > 2 and same_shape(value(biases[-2]).shape, value(biases[-1]).shape):
            biases[-2:] = [self.edit.emit_once(aten.add.Tensor, *map(self._wide, biases[-2:]))]
        require(len(biases) <= 2, "it adds more than two tensors to the scores")
        if self._sinks_outweigh_fills():
            self.empty_row = 0.0
        return biases

    def _sinks_outweigh_fills(self) -> bool:
        """Learned ones are taken to lie far above any fill. They then have all the weight of a row with no key."""
        return self.sinks is not None and "parameter" in _before_moves(self.sinks).meta

    def _require_no_later_gradient(self, hiding: Hiding, later: list[Node | Hiding]) -> None:
        learned = any(isinstance(step, Node) and may_need_gradient(step) for step in later)
        reason = "a learned bias is added after a finite fill, and would get a gradient from rows with no key"
        require(not (learned and self._gradient_passes_the_fill(hiding)), reason, "add it before the fill")

    def _gradient_passes_the_fill(self, hiding: Hiding) -> bool:
        """A row with no key has uniform weights, yet autograd sends a gradient to all that is added to its fill."""
        if not self.edit.trains or hiding.fill == -math.inf or self._sinks_outweigh_fills():
            return False
        seen = Visibility()
        seen.restrict(hiding.mask, hiding.truth)
        has_every_row = not seen.terms and seen.lowest is None and (seen.highest or 0) >= 0
        return not has_every_row

    def _skip_tiles(self, hiding: Hiding) -> None:
        """Where the fill stays a bias, hidden keys can still be skipped, except in rows that see no key at all."""
        once = self.edit.emit_once
        shown = hiding.mask if hiding.truth else once(aten.logical_not.default, hiding.mask)
        empty = once(aten.logical_not.default, once(aten.any.dim, shown, -1, True))
        self.visibility.terms.append((once(aten.logical_or.default, shown, empty), True))
        self.empty_row = 0.0  # never used, since every row now sees a key

    def _wide(self, node: Node) -> Node:
        return node if value(node).dtype == torch.float32 else self.edit.emit_once(aten.to.dtype, node, torch.float32)

    def _filled(self, biases: list[Node], hiding: Hiding) -> Node:
        """Sums the biases and applies the fill to that sum, which gives one bias."""
        require(hiding.fill <= (LOW_ADDEND if self.sinks else LOW_FILL), BESIDE_A_MASK, "fill with -inf")
        passes_none = hiding.fill == -math.inf or not self.edit.trains
        require(passes_none, f"{BESIDE_A_MASK}, where a bias would pass a gradient", "fill with -inf")
        total = self.edit.emit_once(aten.to.dtype, hiding.mask, torch.float32)
        total = self.edit.emit_once(aten.zeros_like.default, total)
        for bias in biases:
            total = self.edit.emit_once(aten.add.Tensor, total, bias)
        hidden = self.edit.emit_once(aten.logical_not.default, hiding.mask) if hiding.truth else hiding.mask
        return self.edit.emit_once(aten.masked_fill.Scalar, total, hidden, hiding.fill)

    def _deepened(self, biases: list[Node], hiding: Hiding) -> Node:
        """The biases' sum. In a row whose highest is a filled key's, the keys that tie with it swallow their scores.

        Every other key of that row is at least 32 lower, which is fp32's step there, and so has no weight.
        """
        once = self.edit.emit_once
        total = reduce(partial(once, aten.add.Tensor), biases)
        highest = once(aten.amax.default, total, [-1], True)
        ties = once(aten.eq.Tensor, total, highest)
        hidden = once(aten.logical_not.default, hiding.mask) if hiding.truth else hiding.mask
        both = partial(once, aten.logical_and.default)
        is_low = both(once(aten.isfinite.default, highest), once(aten.le.Scalar, highest, hiding.fill / 2))
        rows = both(is_low, once(aten.any.dim, both(ties, hidden), -1, True))
        without_others = once(aten.masked_fill.Scalar, total, rows, -math.inf)
        return once(aten.masked_fill.Scalar, without_others, both(rows, ties), LOW_ADDEND)


def before_showing_empty_rows(mask: Node) -> Node | None:
    """`shown`, if this is `shown | ~shown.any(-1, True)`."""
    if not calls(mask, aten.logical_or) or not calls(empty := mask.args[1], aten.logical_not):
        return None
    found = first(empty)
    fits = calls(found, aten.any) and found.args == (first(mask), -1, True)
    return first(mask) if fits and not is_written(mask, empty, found, first(mask)) else None


def _refills(step: Node | Hiding) -> bool:
    return isinstance(step, Hiding) and step.addend is None and step.fill != -math.inf


def is_half_min(hiding: Hiding) -> bool:
    return hiding.fill == torch.finfo(torch.float16).min


def _before_moves(argument: Any) -> Any:
    while (calls(argument, *MOVES) or is_cast(argument)) and not is_written(argument):
        argument = first(argument)
    return argument


def _is_zero(argument: Any) -> bool:
    source = _before_moves(argument)
    return (calls(source, aten.zeros, aten.new_zeros, aten.zeros_like) and not is_written(source)) or (
        number(source) == 0
    )


def is_moderate(argument: Any) -> bool:
    """Zero, or looked up in an embedding table, whose entries are taken to lie far above any mask's fill."""
    source = _before_moves(argument)
    return _is_zero(source) or (calls(source, aten.embedding) and not is_written(source))


def read_choice(node: Node) -> tuple[Any, Hiding] | None:
    """Reads a `masked_fill` or `where` as the value that it keeps and the `Hiding` of the rest."""
    options: list[tuple[Any, Any, bool, Any]] = []
    if calls(node, aten.masked_fill):
        options = [(node.args[0], node.args[1], False, node.args[2])]
    elif calls(node, aten.where) and len(node.args) == 3:
        mask, if_true, if_false = node.args
        options = [(if_true, mask, True, if_false), (if_false, mask, False, if_true)]
    for kept, mask, truth, filler in options:
        fill = number(filler)
        if fill is not None and fill < 0 and value(mask).dtype == torch.bool:
            return kept, Hiding(mask, truth, rounded(fill, value(node).dtype))
    return None
