"""The model, its texts and the device."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from fusedops.cli import UserError

MAX_TOKENS = 512


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UserError(f"--device is {name!r}, but must be cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"--device is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    return device


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    if name is not None:
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def read_texts(path: Path | None, count: int) -> list[str]:
    """The first `count` lines that are not blank. Without a file, paragraphs of Python's own reference manual."""
    if path is None:
        return list(itertools.islice(itertools.cycle(_paragraphs()), count))
    try:
        with path.open(encoding="utf-8-sig") as file:
            texts = list(itertools.islice(filter(None, map(str.strip, file)), count))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if not texts:
        raise UserError(f"{path} holds no text: give one text a line")
    return texts


def _paragraphs() -> Iterator[str]:
    prose_length = 200  # shorter paragraphs are mostly headings and grammar rules
    for topic in sorted(topics):
        paragraphs = (" ".join(paragraph.split()) for paragraph in topics[topic].split("\n\n"))
        yield from (text for text in paragraphs if len(text) >= prose_length and "--" not in text)


def load(name: str, texts: list[str], device: torch.device, generates: bool) -> tuple[Any, dict[str, Any]]:
    """The model in fp32, or its encoder if it has a decoder too, and the texts as one padded batch."""
    try:
        import transformers
    except ImportError:
        raise UserError("this command needs transformers: pip install transformers") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        auto: Any = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
        model = auto.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        if model.main_input_name != "input_ids":
            raise ValueError(f"it reads {model.main_input_name}, and this command feeds text")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
    except Exception as error:  # the hub, the weights' reader and transformers each raise their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {name!r} as a hub name or a model folder: {cause}") from None

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if generates:
        tokenizer.padding_side = "left"
    limit = min(MAX_TOKENS, tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", MAX_TOKENS))
    batch = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt").to(device)
    return model.eval().to(device), {key: batch[key] for key in ("input_ids", "attention_mask")}


def narrow(model: Any, dtype: torch.dtype) -> None:
    """As from_pretrained does it, which leaves rotary's frequencies in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.to(dtype)
