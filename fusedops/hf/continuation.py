"""One text's way through a model: the prompt on a cache that grows, then steps on one of fixed size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from fusedops.decoding.choice import Choice
from fusedops.decoding.workspace import Workspace
from fusedops.hf.inputs import STEADY_TENSORS, StepInputs, read_inputs
from fusedops.hf.step import Encoded, Inputs, Layer, Names
from fusedops.internals.huggingface import is_the_callers
from fusedops.refusal import require

FULL, WINDOWED = hf.DynamicLayer, hf.cache_utils.DynamicSlidingWindowLayer
KNOWN_LAYERS = (FULL, WINDOWED, hf.StaticLayer, hf.StaticSlidingWindowLayer)


class Continuation:
    def __init__(
        self, model: Any, prompt: Tensor, arguments: dict[str, Any], max_length: int, step: Callable[..., None]
    ) -> None:
        """`arguments` are those that `generate` has prepared. Nothing runs yet, and they are not changed."""
        self._model, self._prompt, self._step = model, prompt, step
        self._names = names = Names.of(model, arguments)
        self._stock: Any = arguments.get(names.cache)
        self._sides = _sides_of(self._stock)
        _check_cache(self._stock, self._sides)
        self._arguments = arguments | {names.cache: None}
        if names.mask in arguments and arguments[names.mask] is None:  # from 5.27; it would cost a compile
            self._arguments[names.mask] = torch.ones_like(prompt)
        steps = max(1, max_length - 1 - prompt.shape[1])
        self._inputs = read_inputs(model, prompt, self._arguments, names, steps)
        self._layers: list[Layer] = []
        self._cross_layers: list[Layer] = []
        self._is_loaded = False

    def read_prompt(self) -> Tensor:
        """Returns the last token's logits. No layer of this cache has a window, whose edge would need a compile."""
        sides: list[Any] = [hf.DynamicCache() for _ in self._sides]
        for ours, stock in zip(sides, self._sides, strict=True):
            ours.layers += [FULL() for _ in stock.layers]
        cache = hf.EncoderDecoderCache(*sides) if len(sides) > 1 else sides[0]
        arguments = self._arguments | {self._names.cache: cache}
        inputs = self._model.prepare_inputs_for_generation(self._prompt, is_first_iteration=True, **arguments)
        output = self._model(**inputs, return_dict=True)

        require(output.get(self._names.cache) is cache, "the model makes a cache of its own")
        for ours, stock in zip(sides, self._sides, strict=True):
            made = len(stock.layers or ours.layers)  # a cache that began with none gains them as they are used
            require([*map(type, ours.layers)] == [FULL] * made, "the model changes the layers of its cache")
        self._layers, *crossed = ([(each.keys, each.values) for each in side.layers] for side in sides)
        self._cross_layers = crossed[0] if crossed else []
        batch, length = self._prompt.shape
        for index, layer in enumerate([*self._layers, *self._cross_layers]):
            for x in layer:
                is_usual = x is not None and x.dim() == 4 and len(x) == batch and x.device == self._prompt.device
                require(is_usual and (x.shape[2] == length or index >= len(self._layers)), "a layer's cache is unusual")
        return output.logits[:, -1]

    def load(self, space: Workspace, capacity: int, choice: Choice) -> Callable[[], None]:
        def moved(x: Tensor) -> Tensor:
            """What lies in the workspace already may be overwritten by its longer self."""
            return x.clone() if self._is_loaded else x

        for index, (keys, values) in enumerate(self._layers):
            self._layers[index] = (
                space.extend(f"keys {index}", moved(keys), 2, capacity),
                space.extend(f"values {index}", moved(values), 2, capacity),
            )
        if not self._is_loaded:
            self._load_once(space)
        self._is_loaded = True
        inputs = Inputs(
            names=self._names,
            last=choice.last,
            length=choice.history.length,
            logits=choice.logits,
            layers=self._layers,
            mask=space.extend("mask", self._inputs.mask.bool(), 1, capacity, fill=True),
            window=self._window(),
            positions=self._inputs.positions,
            encoded=self._inputs.encoded,
            cross_layers=self._cross_layers,
            others=self._inputs.others,
        )
        return partial(self._step, self._model, inputs)

    def _load_once(self, space: Workspace) -> None:
        positions, encoded, others = self._inputs.positions, self._inputs.encoded, dict(self._inputs.others)
        if positions is not None:
            positions = space.copy("positions", positions.expand(len(self._prompt), 1), varying=[0])
        if encoded is not None:
            fields = {name: space.copy(f"encoded {name}", x, varying=(0, 1)) for name, x in encoded.fields.items()}
            encoded = Encoded(encoded.kind, fields)
        for name in others.keys() & set(STEADY_TENSORS):
            others[name] = space.copy(name, others[name], varying=(0, 1))
        self._inputs = StepInputs(self._inputs.mask, positions, encoded, others)
        for index, (keys, values) in enumerate(self._cross_layers):
            self._cross_layers[index] = (
                space.copy(f"cross keys {index}", keys, varying=(0, 2)),
                space.copy(f"cross values {index}", values, varying=(0, 2)),
            )

    def _window(self) -> int | None:
        """transformers' cache drops what lies outside a config's window, even where the model's mask has none."""
        layers, config = self._sides[0].layers, self._model.config.get_text_config(decoder=True)
        widths = {getattr(layer, "sliding_window", None) for layer in layers}
        return widths.pop() if len(widths) == 1 and not getattr(config, "attention_chunk_size", None) else None

    def filled_cache(self, length: int) -> Any:
        """The one that `generate` had made, with a copy of this many tokens."""
        for index, (keys, values) in enumerate(self._layers):
            self._sides[0].update(keys[:, :, :length], values[:, :, :length], index)
        for index, (keys, values) in enumerate(self._cross_layers):
            self._sides[1].update(keys, values, index)
            self._stock.is_updated[index] = True
        return self._stock


def _sides_of(cache: Any) -> list[Any]:
    return (
        [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is hf.EncoderDecoderCache else [cache]
    )


def _check_cache(cache: Any, sides: list[Any]) -> None:
    require(cache is not None, "there is no cache")
    require(not is_the_callers(cache), "a cache was passed in")
    for side in sides:
        require(type(side) in (hf.DynamicCache, hf.StaticCache), f"the cache is a {type(side).__name__}")
        require(not side.offloading, "the cache is offloaded")
        for layer in side.layers:
            require(type(layer) in KNOWN_LAYERS, f"the cache has a {type(layer).__name__}")
