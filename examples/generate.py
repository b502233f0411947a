"""Fast `generate()`: one call before it, and nothing else changes."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)

    fusedops.optimize(model.to(device))
    tokens = model.generate(**inputs, max_new_tokens=24)
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
