"""The command's arguments, its steps and its output."""

import argparse
import json
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fusedops import Report, explain
from fusedops.cli import UserError, inputs, measure
from fusedops.report import table

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
LABELS = {"eager": "eager", "inductor": "stock Inductor", "fusedops": "fusedops"}


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fusedops",
        description="Run a Hugging Face text model eagerly, with stock Inductor and with fusedops, and compare them.",
    )
    add = parser.add_argument
    add(
        "model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help="a hub name or a folder (default: %(default)s)"
    )
    add("--text", type=Path, metavar="FILE", help="UTF-8, one text a line (default: Python's reference manual)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--dtype",
        type=lambda name: DTYPES.get(name, name),
        choices=DTYPES.values(),
        help="default: the GPU's best 16-bit type, or float32 on a CPU",
    )
    add("--batch", type=int, help="how many texts to run at once (default: 256 on a GPU, 16 on a CPU)")
    add("--json", action="store_true", help="print the results as JSON")
    return parser


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """A line on standard error that gains a dot each second."""
    done, start = threading.Event(), time.perf_counter()

    def tick() -> None:
        while not done.wait(1):
            print(end=".", file=sys.stderr, flush=True)

    print(doing, end=" ", file=sys.stderr, flush=True)
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        print(f" {time.perf_counter() - start:.1f} s", file=sys.stderr)


@torch.no_grad()
def compare(arguments: argparse.Namespace) -> tuple[dict[str, Any], Report]:
    device = inputs.choose_device(arguments.device)
    dtype = inputs.choose_dtype(arguments.dtype, device)
    if arguments.batch is not None and arguments.batch < 1:
        raise UserError(f"--batch is {arguments.batch}, but must be at least 1")
    texts = inputs.read_texts(arguments.text, arguments.batch or (256 if device.type == "cuda" else 16))
    model, batch = inputs.load(arguments.model, texts, device)
    real = batch["attention_mask"].bool()

    with progress(f"Running {arguments.model} eagerly"):
        exact = model(**batch)[0][real]
        for parameter in model.parameters():  # as from_pretrained does, which leaves rotary's frequencies in fp32
            parameter.data = parameter.to(dtype)
    with progress("Finding what to fuse"):
        report = explain(model, **batch)
    runs = {"eager": model} | {backend: torch.compile(model, backend=backend) for backend in ("inductor", "fusedops")}
    errors = {"eager": measure.relative_error(model(**batch)[0][real], exact)}
    for name in ("inductor", "fusedops"):
        with progress(f"Compiling with {LABELS[name]}"):
            errors[name] = measure.relative_error(runs[name](**batch)[0][real], exact)
    with progress("Timing"):
        steps = {name: partial(run, **batch) for name, run in runs.items()}
        times = measure.median_of_turns(
            {name: partial(measure.round_milliseconds, steps[name], device) for name in runs}
        )

    results = {
        "model": arguments.model,
        "device": measure.device_name(device),
        "dtype": str(dtype).removeprefix("torch."),
        "batch": real.shape[0],
        "length": real.shape[1],
        "real_tokens": int(real.sum()),
        "error": errors,
        "milliseconds": times,
    }
    return results, report


def describe(results: dict[str, Any], report: Report) -> str:
    times, share = results["milliseconds"], results["real_tokens"] / (results["batch"] * results["length"])
    rows = [
        (label, f"{results['error'][name]:.2e}", f"{times[name]:.2f}", f"{times['inductor'] / times[name]:.2f}x")
        for name, label in LABELS.items()
    ]
    heading = (
        f"{results['model']} in {results['dtype']} on {results['device']}\n"
        f"{results['batch']} texts padded to {results['length']} tokens, {share:.0%} of them real"
    )
    comparison = table([("", "error against eager fp32", "ms a batch", "speed over stock"), *rows])
    return f"\n{heading}\n\n{report}\n\n{comparison}"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        results, report = compare(arguments)
    except UserError as error:
        print(f"fusedops: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        print("fusedops: the GPU ran out of memory: try a smaller --batch", file=sys.stderr)
        return 1
    print(json.dumps(results | asdict(report), indent=2) if arguments.json else describe(results, report))
    return 0
