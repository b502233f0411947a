"""One timed case, and tables of them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusedops.report import table

REMARKS = {
    "first_call_seconds": "first call, s",
    "first_token_ms": "first token, ms",
    "peak_gb": "peak memory, GB",
    "gradient_error": "gradients' median error",
}


def is_ours(contender: str) -> bool:
    return contender.startswith("fusedops")


@dataclass
class Result:
    suite: str
    case: str
    unit: str
    times: dict[str, float]
    errors: dict[
        str, float
    ]  # against a wider type; a contender without one is a yardstick that computes something else
    allowed_error: float
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def accurate(self) -> bool:
        """Whether each setting of ours that was asked for ran, within the allowed error."""
        ours = [error for name, error in self.errors.items() if is_ours(name)]
        failed = any(map(is_ours, self.notes.get("failed", ())))
        return not failed and all(error <= self.allowed_error for error in ours)

    @property
    def speedup(self) -> float | None:
        """Our best time over the fastest peer's that computes the same thing. A case that failed has none."""
        peers, ours = ([self.times[name] for name in self.errors if is_ours(name) == side] for side in (False, True))
        return min(peers) / min(ours) if peers and ours and self.accurate else None


def _cell(result: Result, name: str) -> str:
    """The wall time, and in brackets how much of it the GPU works."""
    wall, gpu = result.times.get(name), result.notes.get("gpu_ms", {}).get(name)
    if wall is None:
        return ""
    digits = 2 if wall < 100 else 0
    return f"{wall:.{digits}f}" + (f" ({gpu:.{digits}f})" if gpu else "")


def describe(results: Sequence[Result]) -> str:
    """A table of one suite's results."""
    names = list(dict.fromkeys(name for result in results for name in result.times))
    rates = list(dict.fromkeys(key for result in results for key in result.notes.get("rates", ())))
    rows: list[Sequence[object]] = [
        (f"{results[0].suite} ({results[0].unit})", *names, *rates, "speed-up", "error", "check")
    ]
    for result in results:
        times = [_cell(result, name) for name in names]
        figures = [f"{result.notes['rates'][key]:.3g}" for key in rates]
        errors = [error for name, error in result.errors.items() if is_ours(name)]
        worst = max(errors, key=lambda error: (math.isnan(error), error), default=None)
        rows.append(
            (
                result.case,
                *times,
                *figures,
                f"{result.speedup:.2f}x" if result.speedup else "",
                "" if worst is None else f"{worst:.1e}",
                "FAILED" if not result.accurate else "ok" if errors else "",
            )
        )
    lines = [table(rows)]
    if any(any(result.notes.get("gpu_ms", {}).values()) for result in results):
        lines.append("each time is the wall's, with the GPU's own in brackets")
    if speedups := [result.speedup for result in results if result.speedup]:
        share = "" if len(speedups) == len(results) else f", in {len(speedups)} of {len(results)} cases"
        lines.append(f"geometric mean over the fastest peer: {statistics.geometric_mean(speedups):.2f}x{share}")
    remarks = [f"{r.case}, {name}: {text}" for r in results for name, text in r.notes.get("failed", {}).items()]
    for result in results:
        for key, words in REMARKS.items():
            shown = (
                each for each in result.notes.get(key, {}).items() if each[0] != "eager" or key == "first_token_ms"
            )
            if figures := [f"{name} {x:.3g}" for name, x in shown if x]:
                remarks.append(f"{result.case}, {words}: {', '.join(figures)}")
    return "\n".join(lines + remarks)
