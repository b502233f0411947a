"""Draws the whole models' speed-ups as an SVG, from files that `python -m benchmarks --json` wrote."""

import argparse
import json
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.result import is_ours

TITLE = "Speed-up over the fastest stock setting tried"
LABELS, BARS, FIGURES, ROW, HEADING = 330, 320, 170, 22, 34  # pixels


def speedups(result: Mapping[str, Any]) -> Iterator[tuple[str, float, str]]:
    """A label, a ratio and the stock setting that it is over. CUDA graphs are compared with CUDA graphs."""
    times = result["times"]
    for ours in filter(is_ours, times):
        graphed = ours.endswith(("reduce-overhead", "optimize"))
        has_own_bar = not graphed and "fusedops-reduce-overhead" in times
        peers = [name for name in times if not is_ours(name) and not (has_own_bar and name.endswith("reduce-overhead"))]
        if peers:
            best = min(peers, key=times.get)
            label = result["case"] + ours.replace("fusedops-", ", ").replace("fusedops", "")
            yield label + (", no CUDA graphs" if has_own_bar else ""), times[best] / times[ours], best


def draw(bars: list[tuple[str, float, str]], device: str) -> str:
    width, height = LABELS + BARS + FIGURES, HEADING + ROW * len(bars) + 8
    unit = BARS / max(1.0, *(ratio for _, ratio, _ in bars))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="20" font-weight="bold">{TITLE}, on {escape(device)}</text>',
    ]
    for index, (label, ratio, peer) in enumerate(sorted(bars, key=lambda bar: -bar[1])):
        top, end = HEADING + ROW * index, LABELS + unit * ratio
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{unit * ratio:.0f}" height="{ROW - 5}" fill="#2b7bba"/>',
            f'<text x="{end + 6:.0f}" y="{top + 13}">{ratio:.2f}x <tspan fill="#666">{escape(peer)}</tspan></text>',
        ]
    level = f'<path d="M{LABELS + unit:.0f} {HEADING - 4}V{height - 8}" stroke="#222" stroke-dasharray="3"/>'
    return "\n".join([*lines, level, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    runs = [json.loads(path.read_text()) for path in parser.parse_args().files]
    results = [result for run in runs for result in run["results"] if result["suite"] == "models"]
    if not results or len({run["device"] for run in runs}) > 1:
        parser.error("the files must hold results of the models suite, all from one kind of device")
    if failed := [result["case"] for result in results if not result["accurate"]]:
        parser.error(f"{', '.join(failed)} failed the accuracy check")
    print(draw([bar for result in results for bar in speedups(result)], runs[0]["device"]), end="")


if __name__ == "__main__":
    main()
