"""Small models that generate, beside their eager twins."""

import copy

import torch
import transformers as hf

import fusedops
from tests.rewrite.models import build
from tests.tensors import need_attention

HEADS = {"t5": hf.AutoModelForSeq2SeqLM, "whisper": hf.AutoModelForSpeechSeq2Seq}
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def generator(name, device, dtype=torch.float32, **sizes):
    need_attention(device, dtype)
    sizes |= {"decoder_start_token_id": 0} if name == "t5" else {}
    return build(name, device, dtype, auto=HEADS.get(name, hf.AutoModelForCausalLM), sizes=sizes)


def twins(name, device, layers=1, **sizes):
    """An optimized model, and an eager one. Each layer of a decoder-only model takes seconds to trace."""
    model = generator(name, device, **sizes, **({} if name in HEADS else {"num_hidden_layers": layers}))
    return fusedops.optimize(copy.deepcopy(model)), model


def prompts(model, rows=3, length=7):
    """Text is padded on the left."""
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(rows, 16, 40).to(model.device, model.dtype)}
    mask = torch.arange(length) >= (2 * torch.arange(rows) % length)[:, None]
    ids = torch.randint(3, 100, mask.shape)
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same_generation(model, eager, inputs, **settings):
    """The tokens, and each step's logits and scores."""
    settings = {"max_new_tokens": 10} | EVERYTHING | settings
    actual, expected = model.generate(**inputs, **settings), eager.generate(**inputs, **settings)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    assert torch.equal(actual.sequences, expected.sequences)
    for name in ("logits", "scores"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-4)
    return actual, expected


class Streamer:
    def __init__(self, on_put=lambda count: None):
        self.events, self.on_put = [], on_put

    def put(self, tokens):
        self.events.append((tokens.tolist(), tokens.device.type, tokens.dtype))
        self.on_put(len(self.events))

    def end(self):
        self.events.append("end")
