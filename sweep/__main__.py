"""Rewrites a tiny random model of each architecture. The exit status is 1 if any is wrong or fails."""

import argparse
import json
import logging
import multiprocessing
import os
import resource
import signal
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from sweep import decoding, page, registered, trial

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
SECONDS, MEMORY_BYTES = 120, 10 << 30  # for each architecture


class OutOfTime(BaseException):
    """Not an Exception, so that nothing on the way catches it."""


def _limited(run: Callable[[str], trial.Outcome], architecture: str) -> trial.Outcome:
    def stop(*_: object) -> None:
        raise OutOfTime

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGALRM, stop)
    signal.alarm(SECONDS)
    try:
        return run(architecture)
    except OutOfTime:
        return trial.Outcome(architecture, "not built", f"it took over {SECONDS} s")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help=f"default: all, and then write {PAGE.name}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each outcome to this file, one a line")
    parser.add_argument("--generate", action="store_true", help="compare generate() under optimize, and write no page")
    parser.add_argument("--registered", action="store_true", help='the same for attn_implementation="fusedops"')
    arguments = parser.parse_args()
    run, names = (decoding.run, decoding.ARCHITECTURES) if arguments.generate else (trial.run, MODEL_MAPPING_NAMES)
    run = registered.run if arguments.registered else run

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    run("gpt2")  # each worker is forked from here, with the slow imports done

    outcomes = []
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        for outcome in pool.imap_unordered(partial(_limited, run), arguments.names or names):
            outcomes.append(outcome)
            summary = page.summary(outcome) if run is trial.run else outcome.note
            print(f"{outcome.architecture}: {outcome.status}", summary, flush=True)
            if arguments.json:
                with arguments.json.open("a") as file:
                    print(json.dumps(asdict(outcome)), file=file)
    if not arguments.names and run is trial.run:
        PAGE.write_text(page.write(outcomes), encoding="utf-8")
    return any(outcome.status in ("wrong", "failed") for outcome in outcomes)


if __name__ == "__main__":
    raise SystemExit(main())
