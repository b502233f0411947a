"""Real weights on real text, in the order in which it arrives and sorted by length as sentence-transformers does."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from benchmarks.models import FP32_ERROR
from benchmarks.result import Result
from fusedops.cli import inputs
from fusedops.cli.measure import median_of_turns, relative_error, round_milliseconds

MAX_TOKENS = 256  # sentence-transformers' own limit for this model
BATCHES = 4


def _encode(model: Callable[..., Any], batches: list[dict[str, Tensor]]) -> list[Tensor]:
    return [model(**batch)[0] for batch in batches]


@torch.no_grad()
def run(name: str, device: torch.device) -> Iterator[Result]:
    exact = hf.AutoModel.from_pretrained(name, dtype=torch.float32).to(device)
    model = copy.deepcopy(exact).to(inputs.choose_dtype(None, device))
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(name)
    compile_model = partial(torch.compile, model, dynamic=True)
    contenders = {
        "eager": model,
        "inductor": compile_model(),
        "fusedops": compile_model(backend="fusedops"),
        "fusedops-skip-padding": compile_model(backend="fusedops", options={"skip_padding": True}),
    }
    size = 512 if device.type == "cuda" else 16
    texts = inputs.read_texts(None, BATCHES * size)
    for order, ordered in (("arrival order", texts), ("sorted by length", sorted(texts, key=len, reverse=True))):
        parts = (ordered[start : start + size] for start in range(0, len(texts), size))
        tokenise = partial(tokenizer, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        batches = [dict(tokenise(part).to(device)) for part in parts]
        masks = [batch["attention_mask"].bool() for batch in batches]

        real = {}
        for key, contender in (contenders | {"exact": exact}).items():
            real[key] = torch.cat([y[mask] for y, mask in zip(_encode(contender, batches), masks, strict=True)])
        errors = {key: relative_error(real[key], real["exact"]) for key in contenders}
        timers = {
            key: partial(round_milliseconds, partial(_encode, run, batches), device) for key, run in contenders.items()
        }
        share = len(real["exact"]) / sum(mask.numel() for mask in masks)
        case = f"{BATCHES} batches of {size}, {order}, {share:.0%} real"
        yield Result("text", case, "ms", median_of_turns(timers), errors, 2 * errors["eager"] + FP32_ERROR)
