"""The command's arguments, its steps and its output."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fusedops import Report
from fusedops.cli import UserError, encode, generate, inputs, measure

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fusedops",
        description="Run a Hugging Face text model eagerly, with stock Inductor and with fusedops, and compare them.",
    )
    add = parser.add_argument
    defaults = f"{DEFAULT_MODEL}, or with --generate {DEFAULT_GENERATOR}"
    add("model", nargs="?", metavar="MODEL", help=f"a hub name or a folder (default: {defaults})")
    add("--generate", action="store_true", help="continue each text, and report tokens a second")
    add("--text", type=Path, metavar="FILE", help="UTF-8, one text a line (default: Python's reference manual)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--dtype",
        type=lambda name: DTYPES.get(name, name),
        choices=DTYPES.values(),
        help="default: the GPU's best 16-bit type, or float32 on a CPU",
    )
    add("--batch", type=int, help="how many texts to run at once (default: 256 on a GPU, 16 on a CPU, 1 to generate)")
    add("--json", action="store_true", help="print the results as JSON")
    return parser


@torch.no_grad()
def compare(arguments: argparse.Namespace) -> tuple[dict[str, Any], Report]:
    device = inputs.choose_device(arguments.device)
    dtype = inputs.choose_dtype(arguments.dtype, device)
    if arguments.batch is not None and arguments.batch < 1:
        raise UserError(f"--batch is {arguments.batch}, but must be at least 1")
    count = arguments.batch or (1 if arguments.generate else 256 if device.type == "cuda" else 16)
    name = arguments.model or (DEFAULT_GENERATOR if arguments.generate else DEFAULT_MODEL)
    model, batch = inputs.load(name, inputs.read_texts(arguments.text, count), device, arguments.generate)
    figures, report = (generate if arguments.generate else encode).compare(model, batch, dtype)
    real = batch["attention_mask"]
    facts = {"model": name, "device": measure.device_name(device), "dtype": str(dtype).removeprefix("torch.")}
    return facts | {"batch": real.shape[0], "length": real.shape[1], "real_tokens": int(real.sum())} | figures, report


def describe(results: dict[str, Any], report: Report, generates: bool) -> str:
    share = results["real_tokens"] / (results["batch"] * results["length"])
    heading = (
        f"{results['model']} in {results['dtype']} on {results['device']}\n"
        f"{results['batch']} texts padded to {results['length']} tokens, {share:.0%} of them real"
    )
    return f"\n{heading}\n\n{report}\n\n{(generate if generates else encode).describe(results)}"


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
    print(
        json.dumps(results | asdict(report), indent=2)
        if arguments.json
        else describe(results, report, arguments.generate)
    )
    return 0
