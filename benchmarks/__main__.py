"""Runs the benchmarks. The exit status is 1 if any timed case of ours fails its accuracy check."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import contender, experts, kernels, models, rewrite, start, text, uncompiled, workloads
from benchmarks.result import Result, describe
from fusedops.cli.inputs import choose_device
from fusedops.cli.main import DEFAULT_MODEL
from fusedops.cli.measure import device_name


def main() -> int:
    suites = [*kernels.SUITES, "experts", "models", "uncompiled", "text", "rewrite", "start"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--workloads", nargs="+", choices=workloads.ALL, metavar="NAME", help=", ".join(workloads.ALL))
    parser.add_argument("--settings", nargs="+", choices=contender.SETTINGS, help="by default, each workload's own")
    parser.add_argument("--at-once", type=int, default=1, help="how many workloads to compile together")
    parser.add_argument("--patience", type=float, metavar="SECONDS", help="how long to wait for them to compile")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for the text suite: a hub name or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    arguments = parser.parse_args()

    device = choose_device(arguments.device)
    names = arguments.workloads or list(workloads.GPU if device.type == "cuda" else workloads.CPU)
    machine = {"device": device_name(device), "torch": torch.__version__, "arch": os.environ.get("FUSEDOPS_ARCH", "")}
    print(", ".join(filter(None, machine.values())))

    results: list[Result] = []
    for suite in arguments.suites:
        if suite == "rewrite":
            print(f"\n{rewrite.describe()}", flush=True)
            continue
        if suite == "start":
            print(f"\n{start.describe(arguments.workloads, arguments.settings, device)}", flush=True)
            continue
        if suite == "models":
            cases = models.run(names, arguments.settings, device, arguments.at_once, arguments.patience)
        elif suite == "uncompiled":
            cases = uncompiled.run(names, device)
        elif suite == "experts":
            cases = experts.run(device)
        else:
            cases = text.run(arguments.model, device) if suite == "text" else kernels.run(suite, device)
        first = len(results)
        for result in cases:
            results.append(result)
            if arguments.json:  # after each case, so that a run that is cut short keeps what it had
                rows = [asdict(each) | {"speedup": each.speedup, "accurate": each.accurate} for each in results]
                arguments.json.write_text(json.dumps(machine | {"results": rows}, indent=1) + "\n")
        if results[first:]:
            print(f"\n{describe(results[first:])}", flush=True)
    return 0 if all(result.accurate for result in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
