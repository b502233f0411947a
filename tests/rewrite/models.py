"""Small Hugging Face models with random weights, and batches for them."""

import copy

import torch
import transformers as hf

from tests.accuracy import assert_accurate

LAYERS = 2
SIZES = {"hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "vocab_size": 100}
CONFIGS = {
    "bert": lambda: hf.BertConfig(intermediate_size=128, **SIZES),
    "gpt2": lambda: hf.GPT2Config(bos_token_id=0, eos_token_id=0, **SIZES),
    "llama": lambda: hf.LlamaConfig(intermediate_size=128, num_key_value_heads=2, **SIZES),
}


def counts(name, layers=LAYERS):
    return {"attention": layers, "norm": 2 * layers + 1, "rotary": layers * (name == "llama"), "linear": layers}


def build(name, device, dtype=torch.float32, auto=hf.AutoModel, **options):
    model = auto.from_config(CONFIGS[name](), **options).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # fresh gains are ones and fresh biases zeros, which hide mistakes
            parameter.normal_(std=0.5 if parameter.dim() == 1 else 0.12)
    return model.to(device, dtype)


def batch(device, rows=4, length=37, padded=True):
    mask = torch.ones(rows, length, dtype=torch.long)
    if padded:
        mask[0, length // 2 :] = mask[1, : length // 3] = mask[2:, 1::5] = 0
    return {"input_ids": torch.randint(100, (rows, length), device=device), "attention_mask": mask.to(device)}


def assert_matches_eager(actual, model, inputs, peer=None):
    """Every position is compared, padding too, and the K/V cache if there is one. `peer` sets the allowed error."""

    def tensors(output):
        cache = getattr(output, "past_key_values", None)
        return [output[0], *(x for layer in cache.layers for x in (layer.keys, layer.values))] if cache else [output[0]]

    with torch.autocast(model.device.type, enabled=False):
        exact = exact_twin(model)(**inputs)
    assert_accurate(tensors(actual), tensors((model if peer is None else peer)(**inputs)), tensors(exact))


def exact_twin(model):
    """fp32 is exact enough beside 16 bits. Beside fp32 it takes fp64."""
    narrow = model.dtype != torch.float32
    return copy.deepcopy(model).to(torch.float32 if narrow else torch.float64)
