"""What the rewrite did to a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

FAMILIES = ("attention", "norm", "rotary", "linear")
PADDING = "skip_padding"
FAILURE = "the rewrite failed"


@dataclass(frozen=True)
class NearMiss:
    """Something that looked like one of our ops and was left to Inductor."""

    family: str  # one of FAMILIES, "skip_padding", or "graph" when a whole graph was left
    reason: str
    advice: str = ""  # what the user can change, if anything
    module: str = ""  # its path in the model
    source: str = ""  # file:line
    is_limit: bool = False  # it is what it looked like, and only lies beyond our kernels

    def __str__(self) -> str:
        return f"{self.reason}: {self.advice}" if self.advice else self.reason


@dataclass(frozen=True)
class Deferral:
    """Logits in whose place a graph returns the head's input."""

    results: tuple[int, ...]  # their places among the graph's results
    weight: int  # its place among the graph's arguments
    bias: int | None
    product_type: torch.dtype
    result_type: torch.dtype
    scale: float
    softcap: float


@dataclass
class Report:
    fused: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAMILIES, 0))
    skipped: list[NearMiss] = field(default_factory=list)
    packed: int = 0  # how many of the fused attentions run on packed rows, under skip_padding
    cuda_graphs: str = ""  # what runs under one, where the mode asks for them
    graph_breaks: int = 0  # how many lines of source break the graph
    first_break: str = ""  # file:line
    too_small_to_pack: bool = False  # under skip_padding, a graph runs padded and then zeroes its padded outputs
    deferrals: list[Deferral] = field(default_factory=list, repr=False)  # of one graph, under `optimize`

    def add(self, other: "Report") -> None:
        self.fused = {family: count + other.fused[family] for family, count in self.fused.items()}
        self.skipped += other.skipped
        self.packed += other.packed
        self.too_small_to_pack |= other.too_small_to_pack

    def why_nothing_fused(self) -> str:
        """Empty if something was, or if the rewrite failed, which has a warning of its own."""
        if any(self.fused.values()) or any(miss.reason.startswith(FAILURE) for miss in self.skipped):
            return ""
        if not self.skipped:
            return "it holds no attention, norm, rotary or linear + activation that we recognise"
        return Counter(map(str, self.skipped)).most_common(1)[0][0]

    def why_padding_stays(self) -> str:
        return next((str(miss) for miss in self.skipped if miss.family == PADDING), "")

    def __str__(self) -> str:
        left = Counter(miss.family for miss in self.skipped)
        lines = [table([("family", "fused", "skipped"), *((name, n, left[name]) for name, n in self.fused.items())])]
        if self.packed:
            lines.append(
                f"skip_padding: {self.packed} attentions, and the per-token ops around them, run on packed rows"
            )
        if self.too_small_to_pack:
            lines.append("skip_padding: a batch of this size is faster padded, so its padded outputs are only zeroed")
        if self.cuda_graphs:
            lines.append(f"CUDA graphs: {self.cuda_graphs}")
        # Every layer of a model misses for the same reason, so each reason is shown once, at its first place.
        groups: dict[tuple[str, str], list[NearMiss]] = {}
        for miss in self.skipped:
            groups.setdefault((miss.family, str(miss)), []).append(miss)
        for (family, text), misses in groups.items():
            place = ", ".join(filter(None, (misses[0].module, misses[0].source)))
            lines.append(f"skipped {len(misses)} {family}: {text}" + (f"\n  first at {place}" if place else ""))
        if self.graph_breaks:
            lines.append(f"graph breaks: {self.graph_breaks}\n  first at {self.first_break}")
        return "\n".join(lines)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns: the first to the left, and the rest to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )
