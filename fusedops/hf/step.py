"""The half of a decoding step that goes from a token to logits, on a cache of fixed size."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor

Layer = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, tokens, head size]


@dataclass(frozen=True)
class Names:
    """Of the model's arguments."""

    cache: str
    tokens: str
    mask: str
    positions: str

    @staticmethod
    def of(model: Any, arguments: dict[str, Any]) -> "Names":
        side = "decoder_" if model.config.is_encoder_decoder else ""
        cache = "cache" if "cache" in arguments else "past_key_values"  # renamed by transformers 5.27
        return Names(cache, f"{side}input_ids", f"{side}attention_mask", f"{side}position_ids")


@dataclass(frozen=True)
class Encoded:
    """An encoder's output."""

    kind: type
    fields: dict[str, Tensor]


@dataclass(frozen=True)
class Inputs:
    names: Names
    last: Tensor
    length: Tensor  # of the text, `last` included
    logits: Tensor  # to write
    layers: list[Layer]
    mask: Tensor  # [batch, capacity], and true past the prompt
    window: int | None
    positions: Tensor | None  # of `last`
    encoded: Encoded | None
    cross_layers: list[Layer]
    others: dict[str, Any]  # the same at every step


class FixedLayer(hf.StaticLayer):
    """It is made inside the graph. Its capacity may be a symbol, and all layers share one counter.

    A window is left to the mask, so nothing is ever rolled.
    """

    def __init__(self, layer: Layer, filled: Tensor) -> None:
        self.keys, self.values = layer
        self.batch_size, self.num_heads, self.max_cache_len, _ = self.keys.shape
        self.dtype, self.device, self.is_initialized = self.keys.dtype, self.keys.device, True
        self.cumulative_length: Any = filled

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Layer:
        keys, values, slot = self.keys, self.values, self.cumulative_length.view(1)
        assert keys is not None and values is not None
        keys.index_copy_(2, slot, key_states.to(keys.dtype))
        values.index_copy_(2, slot, value_states.to(values.dtype))
        self.cumulative_length = self.cumulative_length + 1
        return keys, values


class FullLayer(hf.DynamicLayer):
    """Holds a cross-attention's keys and values, with no copy."""

    def __init__(self, layer: Layer) -> None:
        self.keys, self.values = layer
        self.dtype, self.device, self.is_initialized = self.keys.dtype, self.keys.device, True


def decode(model: Any, inputs: Inputs) -> None:
    names, filled = inputs.names, inputs.length - 1
    cache: Any = hf.Cache(layers=[FixedLayer(layer, filled) for layer in inputs.layers])
    # This tells Dynamo that the mask is as long as the cache. Otherwise torch 2.10 writes C++ that does not compile.
    places = torch.arange(inputs.layers[0][0].shape[2], device=filled.device)
    mask = inputs.mask & (places <= filled)
    if inputs.window is not None:
        mask = mask & (places > filled - inputs.window)
    arguments = {names.tokens: inputs.last, names.mask: mask.long(), **inputs.others}
    if inputs.positions is not None:
        arguments[names.positions] = inputs.positions.clone()
        inputs.positions.add_(1)
    if inputs.encoded is not None:
        arguments["encoder_outputs"] = inputs.encoded.kind(**inputs.encoded.fields)
        cache = hf.EncoderDecoderCache(cache, hf.Cache(layers=[FullLayer(layer) for layer in inputs.cross_layers]))
    arguments[names.cache] = cache
    inputs.logits.copy_(model(**arguments, return_dict=True).logits[:, -1])
