"""A model in 8 bits: torchao chooses the precision, and fusedops makes it fast."""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torchao import quantization as ao
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, LENGTH = 2, 512


@torch.no_grad()
def perplexity(model: Any, tokens: Tensor) -> float:
    return float(model(tokens, labels=tokens, use_cache=False).loss.exp())


def main() -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    text = tokenizer(topics["execmodel"], return_tensors="pt").input_ids  # from Python's reference manual
    tokens = text[0, : ROWS * LENGTH].view(ROWS, LENGTH).to(device)
    print(f"as published: {perplexity(model.to(device), tokens):.2f}")

    # The head stays as it is, since it shares its weight with the embedding.
    ao.quantize_(model.model, ao.Int8WeightOnlyConfig())
    print(f"int8 weights: {perplexity(model, tokens):.2f}")

    fusedops.optimize(model)
    print(f"the same under fusedops: {perplexity(model, tokens):.2f}")


if __name__ == "__main__":
    main()
