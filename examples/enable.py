"""`fusedops.enable()` speeds up code that calls plain `torch.compile`, and that you cannot or would rather not edit."""

from typing import Any

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import fusedops

NAME = "distilbert/distilbert-base-uncased"


@torch.no_grad()
def fill_in(text: str) -> Any:
    """Stands for a library that knows nothing of fusedops."""
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), torch.compile(AutoModelForMaskedLM.from_pretrained(NAME))
    batch = tokenizer(text, return_tensors="pt")
    logits = model(**batch).logits[batch["input_ids"] == tokenizer.mask_token_id]
    return tokenizer.decode(logits.argmax(-1))


def main() -> None:
    fusedops.enable()
    print(fill_in("Paris is the [MASK] of France."))
    fusedops.disable()


if __name__ == "__main__":
    main()
