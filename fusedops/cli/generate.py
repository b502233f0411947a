"""The comparison of greedy decoding, for `--generate`."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops import Report, explain, optimize
from fusedops.cli import UserError, inputs, measure
from fusedops.cli.encode import LABELS
from fusedops.internals.huggingface import compile_on_every_device
from fusedops.progress import progress
from fusedops.report import table

NEW_TOKENS = 32
ROUNDS = 3


def compare(model: Any, batch: dict[str, Tensor], dtype: torch.dtype) -> tuple[dict[str, Any], Report]:
    from transformers import CompileConfig

    length = batch["input_ids"].shape[1]
    if length + NEW_TOKENS > (limit := getattr(model.config, "max_position_embeddings", length + NEW_TOKENS)):
        raise UserError(
            f"the longest text has {length} tokens, and {NEW_TOKENS} more pass the model's limit of {limit}"
        )
    inputs.narrow(model, dtype)
    greedy = batch | {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1, "eos_token_id": None}
    runs = {"eager": partial(model.generate, **greedy)}
    with progress("Generating eagerly"):
        tokens = {"eager": runs["eager"]()}
    with progress("Finding what to fuse"):
        report = explain(model, **batch, options=None)
    config: Any = CompileConfig()
    compile_on_every_device(config)
    runs["inductor"] = partial(model.generate, **greedy, cache_implementation="static", compile_config=config)
    runs["fusedops"] = partial(optimize(_sharing_weights(model)).generate, **greedy)
    for backend in ("inductor", "fusedops"):
        with progress(f"Compiling with {LABELS[backend]}"):
            tokens[backend] = runs[backend]()
    with progress("Timing"):
        times = measure.median_of_turns(
            {name: partial(measure.token_milliseconds, run) for name, run in runs.items()}, ROUNDS
        )
    agreeing = {
        name: (each == tokens["eager"])[:, length:].cumprod(1).float().mean().item() for name, each in tokens.items()
    }
    speeds = {name: 1e3 * len(batch["input_ids"]) / time for name, time in times.items()}
    return {"agreement": agreeing, "tokens_a_second": speeds}, report


def _sharing_weights(model: Any) -> Any:
    """A copy that can be optimized while the model stays eager."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def describe(results: dict[str, Any]) -> str:
    speeds = results["tokens_a_second"]
    rows = [
        (LABELS[name], f"{results['agreement'][name]:.0%}", f"{speed:.1f}", f"{speed / speeds['inductor']:.2f}x")
        for name, speed in speeds.items()
    ]
    return table([("", "tokens before it parts from eager", "tokens a second", "speed over stock"), *rows])
