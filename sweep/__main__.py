"""Rewrites a tiny random model of each architecture. The exit status is 1 if any is wrong or fails."""

import argparse
import gc
import json
import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
import transformers as hf

from sweep import decoding, libraries, page, registered, trial
from sweep.limits import in_a_process
from sweep.trial import Outcome

PAGE = Path(__file__).parents[1] / "docs" / "models.md"


def _read(path: Path | None) -> dict[str, Outcome]:
    """An architecture's last line counts."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {each.architecture: each for each in (Outcome(**json.loads(line)) for line in lines)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help=f"default: all, and then write {PAGE.name}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="add each outcome to this file; a run of all skips those it holds"
    )
    parser.add_argument("--generate", action="store_true", help="compare generate() under optimize, and write no page")
    parser.add_argument("--registered", action="store_true", help='the same for attn_implementation="fusedops"')
    arguments = parser.parse_args()
    rewrites = not arguments.generate and not arguments.registered
    runs: dict[str, Callable[[str], Outcome]]
    if arguments.generate:
        runs = dict.fromkeys(decoding.ARCHITECTURES, decoding.run)
    elif arguments.registered:
        runs = dict.fromkeys(libraries.NAMES["transformers"], registered.run)
    else:
        runs = libraries.TRIALS
    if unknown := set(arguments.names) - runs.keys():
        parser.error(f"no such architecture: {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    # Each worker is forked from here, with the slow imports done. Autograd's threads would not survive that.
    trial.run("gpt2", steps=[trial.Trial.forward])
    gc.freeze()

    outcomes = {} if arguments.names else _read(arguments.json)
    tasks = [(runs[name], name) for name in arguments.names or runs if name not in outcomes]
    with ThreadPool(arguments.jobs) as pool:
        for outcome in pool.imap_unordered(in_a_process, tasks):
            outcomes[outcome.architecture] = outcome
            summary = page.summary(outcome) if rewrites else outcome.note
            print(f"{outcome.architecture}: {outcome.status}", summary, flush=True)
            if arguments.json:
                with arguments.json.open("a") as file:
                    print(json.dumps(asdict(outcome)), file=file)
    if rewrites and not arguments.names:
        PAGE.write_text(page.write(outcomes), encoding="utf-8")
    return any(outcome.status in ("wrong", "failed") for outcome in outcomes.values())


if __name__ == "__main__":
    raise SystemExit(main())
