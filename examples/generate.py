"""Fast `generate()`: a static cache, and fusedops as the backend of the decoding step."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model: Any = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)

    config: Any = CompileConfig(backend="fusedops")
    config._compile_all_devices = True  # transformers compiles for a CPU only when told so
    tokens = model.to(device).generate(
        **inputs, max_new_tokens=24, cache_implementation="static", compile_config=config
    )
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
