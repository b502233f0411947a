"""The comparison of one forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops import Report, explain
from fusedops.cli import inputs, measure
from fusedops.progress import progress
from fusedops.report import table

LABELS = {
    "eager": "eager",
    "inductor": "stock Inductor",
    "fusedops": "fusedops",
    "skip_padding": "fusedops, skip_padding",
}
SKIP_PADDING: dict[str, Any] = {"skip_padding": True}


def compare(model: Any, batch: dict[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, Any], Report]:
    real = batch["attention_mask"].bool()
    with progress("Running eagerly"):
        exact = model(**batch)[0][real]
        inputs.narrow(model, dtype)
    with progress("Finding what to fuse"):
        report = explain(model, **batch, options=SKIP_PADDING)
    runs = {"eager": model} | {backend: torch.compile(model, backend=backend) for backend in ("inductor", "fusedops")}
    if report.packed or report.too_small_to_pack:
        runs["skip_padding"] = torch.compile(model, backend="fusedops", options=SKIP_PADDING)
    errors = {"eager": measure.relative_error(model(**batch)[0][real], exact)}
    for name in list(runs)[1:]:
        with progress(f"Compiling with {LABELS[name]}"):
            errors[name] = measure.relative_error(runs[name](**batch)[0][real], exact)
    with progress("Timing"):
        timers = {
            name: partial(measure.round_milliseconds, partial(run, **batch), real.device) for name, run in runs.items()
        }
        return {"error": errors, "milliseconds": measure.median_of_turns(timers)}, report


def describe(results: dict[str, Any]) -> str:
    times, share = results["milliseconds"], results["real_tokens"] / (results["batch"] * results["length"])
    labels = LABELS | {"skip_padding": f"{LABELS['skip_padding']} ({share:.0%} real)"}
    rows = [
        (labels[name], f"{results['error'][name]:.2e}", f"{time:.2f}", f"{times['inductor'] / time:.2f}x")
        for name, time in times.items()
    ]
    return table([("", "error against eager fp32", "ms a batch", "speed over stock"), *rows])
